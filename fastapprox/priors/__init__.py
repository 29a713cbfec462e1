"""Priors as users state them, as sums of terms, and their hyperparameters."""
