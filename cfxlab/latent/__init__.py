"""Counterfactuals as paths in a generator's latent space: PCG and its gradient descent baselines."""
