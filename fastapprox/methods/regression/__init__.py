"""Laplace, VI and EP for regressions, whose precision is always prior + Zᵀ W Z."""

from fastapprox.methods.regression.routes import fit

__all__ = ["fit"]
