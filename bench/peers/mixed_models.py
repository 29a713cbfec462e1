"""Mixed models by maximum likelihood (Laplace's, or REML), in glmm and in GPBoost.

Each gives the fixed effects, and computes their standard errors. Each is handed its input in the
form that it likes best, which spares it time.
"""

import glmm
import gpboost
import numpy as np

from bench.harness import Solver


def glmm_solver(mixed):
    """It has no tolerance to set."""
    data = mixed.data.astype(dict.fromkeys(mixed.groups, "category"))
    columns = {name: data[name] for name in ["y", *mixed.fixed, *mixed.groups]}
    options = {"family": "binomial"}
    if mixed.linear:
        options = {"family": "gaussian", "reml": True, "satterthwaite": False}
    if mixed.trials:
        columns["y"] = data.y / data[mixed.trials]
        options["weights"] = data[mixed.trials].to_numpy(float)
    return Solver("glmm", lambda _: glmm.fit(columns, mixed.formula, **options).beta, [None])


def gpboost_solver(mixed):
    """For random intercepts."""
    X = np.c_[np.ones(len(mixed.data)), mixed.data[mixed.fixed].to_numpy(float)]
    y = mixed.data.y.to_numpy(float)
    groups = mixed.data[mixed.groups].to_numpy()
    options = {"likelihood": "bernoulli_logit"}
    if mixed.trials:
        trials = mixed.data[mixed.trials].to_numpy(float)
        y = y / trials
        options = {"likelihood": "binomial_logit", "weights": trials}

    def run(tol):
        model = gpboost.GPModel(group_data=groups, **options)
        model.fit(y=y, X=X, params={"delta_rel_conv": tol})
        return np.asarray(model.get_coef(std_err=True, format_pandas=False))[0]

    return Solver("GPBoost", run, [1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10])


def solvers(mixed):
    """The likely winner first.

    GPBoost is left out where it would fit another model: it has no correlated effects and no REML.
    """
    if mixed.slope or mixed.linear:
        return [glmm_solver(mixed)]
    # A call into glmm cannot be abandoned, and on thousands of crossed levels it takes minutes.
    if sum(count > 2000 for count in mixed.levels) > 1:
        return [gpboost_solver(mixed)]
    return [glmm_solver(mixed), gpboost_solver(mixed)]
