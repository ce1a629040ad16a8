defaults:
  - named
  - _self_

name: torchvision/vgg19
