defaults:
  - named
  - _self_

name: resnet50.a1_in1k
cut: layer4.0
