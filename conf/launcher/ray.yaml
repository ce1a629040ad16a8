# @package _global_
defaults:
  - override /hydra/launcher: ray

hydra:
  launcher:
    ray:
      init:
        address: ${oc.env:RAY_ADDRESS,local}
        include_dashboard: false
      remote:
        num_cpus: 1
        num_gpus: 0
