"""Datasets, labels, keypoints and image preprocessing."""
