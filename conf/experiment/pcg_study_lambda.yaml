# @package _global_
# A study of λ and its schedule on MNIST: proximity against semantic change.
defaults:
  - mnist_pcg
  - /base/_study
  - _self_

limit: 64
hydra:
  sweeper:
    n_trials: 30
    params:
      loss.weight: tag(log, interval(0.1, 100000.0))
      loss.stages: range(1, 6)
      loss.growth: tag(log, interval(2.0, 30.0))
