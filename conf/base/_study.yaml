# @package _global_
defaults:
  - override /hydra/sweeper/sampler: tpe

pictures: 0
hydra:
  mode: MULTIRUN
  sweeper:
    sampler:
      seed: ${seed}
