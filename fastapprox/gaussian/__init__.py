"""The Gaussian and its forms."""
