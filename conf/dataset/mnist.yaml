defaults:
  - /schema/MnistSettings@_here_
