"""Transplants: replace regions of an image with the matching regions of images of the target class."""
