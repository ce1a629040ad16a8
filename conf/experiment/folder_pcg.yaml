# @package _global_
# PCG on your own images, with networks trained on first use. Needs dataset.root.
defaults:
  - /base/_latent_photos
  - _self_
  - override /dataset: folder
