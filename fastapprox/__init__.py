"""Fast Laplace, variational and EP inference on CPU."""
