defaults:
  - /schema/SmallClassifierSettings@_here_
  - _self_

size: ${generator.size}
