defaults:
  - keypoints
  - _self_

pixel_flips:
  _target_: cfxlab.cells.metrics.measure_pixel_flips
  _partial_: true
