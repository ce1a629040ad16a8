"""Load classifiers and generators from names, files and objects."""
