"""The Laplace maximum-likelihood fit of a logistic mixed model, by glmm and by GPBoost."""

import glmm
import gpboost
import numpy as np

from bench.harness import Solver


def glmm_solver(formula, data):
    """It has no tolerance to set. The result is the fixed effects, as for GPBoost."""
    columns = {name: data[name] for name in data}
    return Solver("glmm", lambda _: glmm.fit(columns, formula, family="binomial").beta, [None])


def gpboost_solver(X, y, groups):
    """With standard errors, as the others give, and from a ready design, which spares it time."""
    X = np.c_[np.ones(len(X)), X]

    def run(tol):
        model = gpboost.GPModel(group_data=groups, likelihood="bernoulli_logit")
        model.fit(y=y, X=X, params={"delta_rel_conv": tol})
        return np.asarray(model.get_coef(std_err=True, format_pandas=False))[0]

    return Solver("GPBoost", run, [1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10])
