# @package _global_
# All five rows of Table 5, as one table.
defaults:
  - cub_parts
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: goyal,goyal_multi,semantic,parts,parts_max
