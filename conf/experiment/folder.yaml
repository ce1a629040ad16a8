# @package _global_
# Transplants on your own images, one directory per class. Needs dataset.root.
defaults:
  - /schema/OwnPhotoSettings@_global_
  - _self_
  - override /dataset: folder
  - override /model: named
  - override /method: transplant

limit: 200
