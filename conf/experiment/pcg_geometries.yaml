# @package _global_
# The poster's Figure 1: paths under four geometries on MNIST.
defaults:
  - mnist_pcg
  - _self_

limit: 32
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      geometry: straight,pixel,standard,robust
