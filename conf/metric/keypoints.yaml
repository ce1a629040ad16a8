family: cells
keypoints:
  _target_: cfxlab.cells.metrics.measure_keypoints
  _partial_: true
true_parts:
  _target_: cfxlab.cells.metrics.measure_true_parts
  _partial_: true
