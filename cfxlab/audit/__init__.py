"""Find and test the cues that a classifier relies on for each class."""
