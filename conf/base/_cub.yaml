# @package _global_
defaults:
  - override /dataset: cub
  - override /model: resnet50
  - override /solver: greedy

target: confusion
pool: test
