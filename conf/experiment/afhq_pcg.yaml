# @package _global_
# The poster's setting on AFHQ: StyleGAN2, a robust ResNet-50, VGG-19. Needs dataset.root.
defaults:
  - /base/_poster
  - _self_

generator:
  checkpoint: https://api.ngc.nvidia.com/v2/models/nvidia/research/stylegan2/versions/1/files/stylegan2-afhqv2-512x512.pkl
