defaults:
  - /schema/SmallClassifierSettings@_here_
  - _self_

size: 112
local: true  # each cell has a small receptive field
steps: 400
