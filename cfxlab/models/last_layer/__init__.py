"""Access the last linear layer of a classifier, in a torch module or an ONNX graph."""
