# @package _global_
# Why is this image A and not B? Needs image, and dataset.root for reference images.
defaults:
  - folder
  - _self_

image: ???
model:
  fit: false
