"""Base classes, records, metrics and target selection, which all methods share."""
