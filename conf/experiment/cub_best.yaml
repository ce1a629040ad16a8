# @package _global_
# This project's best setting: a beam over all images of the target, with no auxiliary network.
defaults:
  - /base/_cub
  - _self_
  - override /solver: beam

pool: mirrored
distractors: 120
loss:
  lambda2: 1.4
solver:
  width: 12
  doubt: 2.5
  rewarded_only: true
