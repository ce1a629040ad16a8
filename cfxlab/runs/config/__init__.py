"""Compose, validate and instantiate a run's config."""
