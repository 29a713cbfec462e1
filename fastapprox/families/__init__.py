"""The regression models, one likelihood in each file."""
