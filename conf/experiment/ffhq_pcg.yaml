# @package _global_
# The same on FFHQ faces, sorted into one directory per class. Needs dataset.root.
defaults:
  - /base/_poster
  - _self_

generator:
  checkpoint: https://nvlabs-fi-cdn.nvidia.com/stylegan2-ada-pytorch/pretrained/ffhq.pkl
