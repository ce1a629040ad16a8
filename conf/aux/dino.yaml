defaults:
  - /schema/DinoSettings@_here_
