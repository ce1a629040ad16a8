"""A single run: its config, the Lightning loop, the result directory and W&B."""
