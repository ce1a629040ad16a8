# @package _global_
# The poster's Table 1 and Figure 4: all five methods on MNIST.
defaults:
  - mnist_pcg
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      solver: revise,vsgd,rsgd,rsgd_c,pcg
