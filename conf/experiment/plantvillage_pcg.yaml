# @package _global_
# PCG on PlantVillage leaves at 64 px. Needs dataset.root.
defaults:
  - folder_pcg
  - _self_
