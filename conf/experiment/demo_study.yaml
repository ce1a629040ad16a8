# @package _global_
# A 60-trial study of λ₂ and D on the synthetic birds.
defaults:
  - demo
  - /base/_study
  - _self_
  - override /metric: keypoints

hydra:
  sweeper:
    n_trials: 60
    params:
      loss.lambda2: interval(0.0, 10.0)
      loss.tolerance: interval(0.0, 3.0)
    queue:
      - {loss.lambda2: 0.0, loss.tolerance: 0.0}
      - {loss.lambda2: 10.0, loss.tolerance: 0.0}
