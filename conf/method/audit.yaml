# @package _global_
defaults:
  - /schema/AuditSettings@_global_
  - /aux: dino
  - _self_

classes: null
audit: null
ignore: null

method:
  name: audit
  _target_: cfxlab.audit.method.AuditMethod
  declaration: cfxlab.audit.declaration.AUDIT
