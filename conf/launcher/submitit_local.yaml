# @package _global_
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  sweeper:
    n_jobs: 2
  launcher:
    timeout_min: 240
