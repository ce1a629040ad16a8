defaults:
  - /schema/LatentLoss@_here_
