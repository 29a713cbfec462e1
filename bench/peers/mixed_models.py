"""Mixed models by maximum likelihood (Laplace's, or REML), in glmm and in GPBoost.

Each gives the fixed effects, and computes their standard errors. None has more to do than to read
the frame that we are given.
"""

import glmm
import gpboost
import numpy as np

from bench.harness import Solver


def glmm_solvers(mixed):
    """From the frame's arrays, and from ready categories: which is faster depends on the size.

    It has no tolerance to set.
    """
    options = {"family": "binomial"}
    if mixed.linear:
        options = {"family": "gaussian", "reml": True, "satterthwaite": False}
    categories = {group: mixed.data[group].astype("category") for group in mixed.groups}

    def run(ready):
        names = [name for name in ["y", *mixed.fixed, *mixed.groups] if name not in ready]
        columns = {name: mixed.data[name].values for name in names} | ready
        weights = None
        if mixed.trials:
            weights = mixed.data[mixed.trials].values
            columns["y"] = columns["y"] / weights
        return glmm.fit(columns, mixed.formula, weights=weights, **options).beta

    return [
        Solver("glmm", lambda _: run({}), [None]),
        Solver("glmm", lambda _: run(categories), [None]),
    ]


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
        return glmm_solvers(mixed)
    # A call into glmm cannot be abandoned, and on thousands of crossed levels it takes minutes.
    if sum(count > 2000 for count in mixed.levels) > 1:
        return [gpboost_solver(mixed)]
    return [*glmm_solvers(mixed), gpboost_solver(mixed)]
