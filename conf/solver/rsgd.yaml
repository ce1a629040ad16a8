defaults:
  - /schema/RSGDSettings@_here_
