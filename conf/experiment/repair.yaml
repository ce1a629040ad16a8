# @package _global_
# Fine-tunes a copy of the model to ignore an audit's cues. Needs audit, ignore and dataset.root.
defaults:
  - _self_
  - override /dataset: folder
  - override /model: named
  - override /method: repair

audit: ???
ignore: ???
