"""Read keypoint files, and assign their points to images."""
