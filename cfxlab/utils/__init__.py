"""Utilities that do not depend on any method."""
