"""Laplace, VI and EP for a regression whose hyperparameters are given."""
