defaults:
  - /schema/CubSettings@_here_
