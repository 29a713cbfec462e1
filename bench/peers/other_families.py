"""Maximum likelihood for gamma, negative binomial and ordinal responses. Each gives coefficients.

glum's negative binomial takes its shape as known, so it is given the fitted one for nothing.
"""

from functools import partial

import numpy as np
import sklearn
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor, NegativeBinomialDistribution
from sklearn.linear_model import GammaRegressor
from statsmodels.miscmodels.ordinal_model import OrderedModel

from bench.harness import Solver
from bench.peers.scipy_solvers import without_spinning


def _glum(X, y, family):
    def fit(solver, tol):
        options = {"solver": solver, "gradient_tol": tol, "max_iter": 10_000}
        model = GeneralizedLinearRegressor(
            family=family, link="log", alpha=0, force_all_finite=False, **options
        ).fit(X, y)
        return np.r_[model.intercept_, model.coef_]

    lbfgs = without_spinning(partial(fit, "lbfgs"))
    return [Solver("glum irls-ls", partial(fit, "irls-ls")), Solver("glum lbfgs", lbfgs)]


def gamma(X, y, shape):
    def scikit(solver, tol):
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            model = GammaRegressor(alpha=0, solver=solver, tol=tol, max_iter=10_000).fit(X, y)
        return np.r_[model.intercept_, model.coef_]

    def irls(tol):
        family = sm.families.Gamma(sm.families.links.Log())
        return sm.GLM(y, sm.add_constant(X), family, hasconst=True).fit(tol=tol).params

    return [
        Solver("scikit-learn lbfgs", without_spinning(partial(scikit, "lbfgs"))),
        Solver("scikit-learn newton-cholesky", partial(scikit, "newton-cholesky")),
        *_glum(X, y, "gamma"),
        Solver("statsmodels irls", irls),
    ]


def negative_binomial(X, y, shape):
    def lbfgs(tol):
        model = sm.NegativeBinomial(y, sm.add_constant(X), check_rank=False, hasconst=True)
        options = {"maxiter": 1000, "disp": False, "skip_hessian": True, "factr": 10}
        return model.fit(method="lbfgs", pgtol=tol, **options).params[:-1]

    own = _glum(X, y, NegativeBinomialDistribution(theta=1 / shape))
    return [*own, Solver("statsmodels lbfgs", without_spinning(lbfgs))]


def ordinal(X, y, shape):
    def lbfgs(tol):
        model = OrderedModel(y, X, distr="logit")
        options = {"maxiter": 1000, "disp": False, "skip_hessian": True, "factr": 10}
        found = model.fit(method="lbfgs", pgtol=tol, **options).params
        return np.r_[model.transform_threshold_params(found)[1:-1], found[: X.shape[1]]]

    return [Solver("statsmodels lbfgs", without_spinning(lbfgs), [1e-3, 1e-4, 1e-5, 1e-6, 1e-7])]
