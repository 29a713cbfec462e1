"""Pictures of a posterior, drawn with matplotlib."""

from fastapprox.plot.calibration import calibration
from fastapprox.plot.charts import coefficients, convergence
from fastapprox.plot.density import density
from fastapprox.plot.effect import effect
from fastapprox.plot.predictive import predictive

__all__ = ["calibration", "coefficients", "convergence", "density", "effect", "predictive"]
