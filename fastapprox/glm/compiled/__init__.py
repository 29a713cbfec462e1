"""Fits that `kernels.engine` makes from plain arrays: small ones, and those of one large factor."""
