defaults:
  - named
  - _self_

name: torchvision/vgg16_bn  # as in the papers' checkpoints; vgg16.tv_in1k has no batch norm, and is on the Hub
cut: features
