defaults:
  - named
  - _self_

name: null
network:
  _target_: ???  # a class or function that returns an nn.Module
