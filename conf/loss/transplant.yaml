defaults:
  - /schema/TransplantLoss@_here_
