"""Compute the scores that cell searches request: the engine, the incremental head and its kernels."""
