"""Fine-tune a classifier to ignore audited cues, or export counterbalanced images."""
