# @package _global_
defaults:
  - /schema/RepairSettings@_global_
  - /aux: dino
  - _self_

ignore: null

method:
  name: repair
  _target_: cfxlab.repair.method.RepairMethod
  declaration: cfxlab.repair.declaration.REPAIR
