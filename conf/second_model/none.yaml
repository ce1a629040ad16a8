# @package _global_
# Explain the classifier alone, with the poster's loss and geometry.
defaults:
  - /schema/SingleModelLossSettings@loss
