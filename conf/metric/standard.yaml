family: latent
closeness:
  _target_: cfxlab.latent.metrics.measure_closeness
  _partial_: true
faithfulness:
  _target_: cfxlab.latent.metrics.measure_faithfulness
  _partial_: true
realism:
  _target_: cfxlab.latent.image_metrics.Realism
  network: standard
  vgg: vgg16.tv_in1k  # the trunk of LPIPS, from the Hub; null for AlexNet, from torchvision
