# @package _global_
# The robust network's class loss guides the search too.
defaults:
  - /schema/PhotoSettings@_global_
  - /schema/PhotoLossSettings@loss
  - override /geometry: robust_unit
