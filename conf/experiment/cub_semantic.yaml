# @package _global_
# Table 5: the semantic loss of Vandenhende et al.
defaults:
  - /base/_cub
  - _self_
  - override /row: semantic
