# @package _global_
# Table 5: the parts loss at its strongest.
defaults:
  - /base/_cub
  - _self_
  - override /row: parts_max
