# @package _global_
defaults:
  - /schema/ExampleSettings@_global_
  - /solver: transplant
  - /loss: transplant
  - /metric: transplant
  - /aux: dino
  - _self_

method:
  name: transplant
  _target_: cfxlab.transplant.method.TransplantMethod
  declaration: cfxlab.transplant.declaration.TRANSPLANTS
