# @package _global_
# Experiment 1: 400 trials over λ₁, λ₂, D and S.
defaults:
  - cub_goyal_multi
  - /base/_study
  - _self_
  - override /metric: keypoints
  - override /solver: screened

limit: 1000
hydra:
  sweeper:
    n_trials: 400
    params:
      loss.lambda2: interval(0.0, 10.0)
      loss.tolerance: interval(0.0, 3.0)
      loss.lambda1: interval(0.0, 2.0)
      loss.simplify: choice(false, true)
