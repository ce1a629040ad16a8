# @package _global_
defaults:
  - override /method: latent

limit: 256
