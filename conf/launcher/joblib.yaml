# @package _global_
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher:
    n_jobs: 2
