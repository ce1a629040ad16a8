"""Cues that can be added to an image and removed from it."""
