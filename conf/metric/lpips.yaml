defaults:
  - standard
  - _self_

realism:
  network: lpips
