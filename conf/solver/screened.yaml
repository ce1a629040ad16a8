defaults:
  - /schema/Screened@_here_
