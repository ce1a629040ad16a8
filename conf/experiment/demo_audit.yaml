# @package _global_
# An audit of a model that learned a stamp as a shortcut on the synthetic birds. No download, no account.
defaults:
  - _self_
  - override /dataset: marked_birds
  - override /method: audit
  - override /aux: none

limit: 200
model: {size: 96, local: false, steps: 200}
