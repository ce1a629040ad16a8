defaults:
  - /schema/ClassifierSettings@_here_
  - _self_

name: resnet18.a1_in1k  # a timm name, torchvision/NAME, a Hugging Face name or directory, or an ONNX file
fit: null  # fit the last layer to the dataset unless the model has class names or a checkpoint
