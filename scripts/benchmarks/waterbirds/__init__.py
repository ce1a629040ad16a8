"""Audit and repair models on Waterbirds (Sagawa et al., 2020), rebuilt with other backgrounds."""
