"""Laplace, variational inference and expectation propagation."""
