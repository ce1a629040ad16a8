defaults:
  - /schema/ClassifierSettings@_here_
  - _self_

name: torchvision/resnet18
checkpoint: hf://madrylab/robust-imagenet-models/resnet18_l2_eps3.ckpt
fit: true
