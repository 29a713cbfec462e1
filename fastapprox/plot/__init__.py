"""Pictures of a posterior, drawn with matplotlib."""

from fastapprox.plot.charts import coefficients, convergence, density, predictive

__all__ = ["coefficients", "convergence", "density", "predictive"]
