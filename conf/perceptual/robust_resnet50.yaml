defaults:
  - /schema/ClassifierSettings@_here_
  - _self_

name: torchvision/resnet50
checkpoint: hf://madrylab/robust-imagenet-models/resnet50_l2_eps3.ckpt
