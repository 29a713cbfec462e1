"""Bayesian regressions as scikit-learn estimators."""

from fastapprox._errors import require

require("sklearn", "sklearn")

from fastapprox.sklearn.classifier import BayesianLogisticRegression  # noqa: E402
from fastapprox.sklearn.regressors import (  # noqa: E402
    BayesianLinearRegression,
    BayesianPoissonRegression,
)

__all__ = ["BayesianLinearRegression", "BayesianLogisticRegression", "BayesianPoissonRegression"]
