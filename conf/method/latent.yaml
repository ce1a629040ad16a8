# @package _global_
defaults:
  - /schema/LatentSettings@_global_
  - /schema/InversionSettings@inversion
  - /solver: pcg
  - /loss: latent
  - /metric: stand_in
  - /generator: small
  - /perceptual: small
  - /judge: small
  - /geometry: robust
  - _self_

method:
  name: latent
  _target_: cfxlab.latent.method.LatentMethod
  declaration: cfxlab.latent.declaration.GEODESICS

# n images span fewer than n dimensions, so training a generator needs at least one image per latent dimension.
min_photos: ${oc.select:generator.latent,0}
