defaults:
  - /schema/SmallRobustSettings@_here_
  - _self_

size: ${generator.size}
