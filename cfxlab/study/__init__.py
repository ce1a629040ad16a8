"""Sweeps: the Optuna study and the analysis of its trials."""
