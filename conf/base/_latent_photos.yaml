# @package _global_
defaults:
  - /base/_latent
  - /second_model: robust
  - override /model: small_latent
