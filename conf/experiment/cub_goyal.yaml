# @package _global_
# Table 5: Goyal et al., one distractor.
defaults:
  - /base/_cub
  - _self_
  - override /row: goyal
