"""The built-in datasets, and datasets over users' directories and Python objects."""
