# @package _global_
distractors: 20
solver:
  keep: 0.2
loss:
  lambda1: 0.0
  lambda2: 10.0
  tolerance: 0.0
