defaults:
  - /schema/CellLoss@_here_
