"""Benchmarks against reference implementations of the published algorithms. docs/speed.md explains each case."""
