"""Batched tensor functions that describe, align and composite image regions. They inherit their inputs' device."""
