family: transplant
size:
  _target_: cfxlab.transplant.metrics.measure_size
  _partial_: true
robustness:
  _target_: cfxlab.transplant.metrics.measure_robustness
  _partial_: true
keypoints:
  _target_: cfxlab.transplant.metrics.measure_keypoints
  _partial_: true
spill:
  _target_: cfxlab.transplant.metrics.measure_spill
  _partial_: true
