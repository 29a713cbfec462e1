"""Pictures of a posterior, drawn with matplotlib."""

from fastapprox.plot.answers import calibration, effect
from fastapprox.plot.charts import coefficients, convergence, density, predictive

__all__ = ["calibration", "coefficients", "convergence", "density", "effect", "predictive"]
