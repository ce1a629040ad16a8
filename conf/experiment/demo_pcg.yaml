# @package _global_
# PCG on the synthetic birds. No download, no account.
defaults:
  - /base/_latent_photos
  - _self_

limit: 64
dataset:
  train: 500
generator:
  latent: 256
  steps: 3000
  critic: 0.0
perceptual:
  steps: 500
judge:
  steps: 500
