# @package _global_
# Table 5: the parts loss, balanced.
defaults:
  - /base/_cub
  - _self_
  - override /row: parts
