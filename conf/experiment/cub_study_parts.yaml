# @package _global_
# Experiment 2: 400 trials over λ₂ and D.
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
    queue:
      - {loss.lambda2: 0.0, loss.tolerance: 0.0}
      - {loss.lambda2: 10.0, loss.tolerance: 0.0}
