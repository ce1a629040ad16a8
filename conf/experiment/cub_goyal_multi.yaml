# @package _global_
# Table 5: Goyal et al. with 20 distractors.
defaults:
  - /base/_cub
  - _self_
  - override /row: goyal_multi
