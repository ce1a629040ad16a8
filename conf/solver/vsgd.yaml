defaults:
  - /schema/VSGDSettings@_here_
