# @package _global_
defaults:
  - /schema/ExampleSettings@_global_
  - /solver: screened
  - /loss: cells
  - /metric: cells
  - /aux: dino
  - _self_

method:
  name: cells
  _target_: cfxlab.cells.method.CellSwapMethod
  declaration: cfxlab.cells.declaration.CELL_SWAPS
