"""Pictures of a posterior, drawn with matplotlib."""

from fastapprox.plot.answers import calibration, effect
from fastapprox.plot.charts import coefficients, convergence, density
from fastapprox.plot.predictive import predictive

__all__ = ["calibration", "coefficients", "convergence", "density", "effect", "predictive"]
