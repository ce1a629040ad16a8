defaults:
  - /schema/Beam@_here_
