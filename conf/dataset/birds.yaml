defaults:
  - /schema/BirdsSettings@_here_
