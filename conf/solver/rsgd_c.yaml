defaults:
  - /schema/RSGDCSettings@_here_
