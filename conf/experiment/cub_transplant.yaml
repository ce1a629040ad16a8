# @package _global_
# Transplants with the model, queries and targets of cub_parts. The search is given no keypoints.
defaults:
  - /base/_cub
  - _self_
  - override /method: transplant
  - override /solver: transplant

distractors: 30
