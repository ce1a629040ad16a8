_target_: cfxlab.load_classifier
network:
  _target_: tests.networks.Patches
  gain: 8.0
preprocess: {size: 32, resize: 32, squash: false, mean: [0, 0, 0], std: [1, 1, 1]}
