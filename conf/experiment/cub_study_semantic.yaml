# @package _global_
# The 18-point grid over λ₁ and τ of Figure 9.
defaults:
  - cub_goyal_multi
  - _self_
  - override /metric: keypoints
  - override /solver: screened

limit: 1000
pictures: 0
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      loss.lambda1: 0.1,0.2,0.4,0.7,1.0,2.0
      loss.tau: 0.05,0.1,0.2
