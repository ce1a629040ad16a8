"""Checks for the faults of a dataset itself: leaks across its split, confounded sources and label errors."""
