"""Estimate the scores of all edits from a sample, so that only those that could be the best are computed."""
