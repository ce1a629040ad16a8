"""Adapt users' networks and transforms to RGB images in and logits out."""
