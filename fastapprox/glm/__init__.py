"""Regression: its model, and its Laplace, VI and EP."""
