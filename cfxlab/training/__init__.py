"""Training of the networks for which a dataset has no pretrained weights."""
