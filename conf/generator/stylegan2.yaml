defaults:
  - /schema/StyleGAN2Settings@_here_
