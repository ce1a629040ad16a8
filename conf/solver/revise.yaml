defaults:
  - /schema/REVISESettings@_here_
