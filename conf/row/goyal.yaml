# @package _global_
distractors: 1
solver:
  keep: 1.0
loss:
  lambda1: 0.0
  lambda2: 0.0
  tolerance: 0.0
