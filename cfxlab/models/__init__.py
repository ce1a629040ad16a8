"""Classifiers, generators and feature networks, with their loaders and fingerprints."""
