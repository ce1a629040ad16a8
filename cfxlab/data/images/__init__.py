"""Decode, convert and preprocess images."""
