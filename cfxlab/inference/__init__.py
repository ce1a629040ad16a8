"""Run networks on images in batches, and cache their outputs."""
