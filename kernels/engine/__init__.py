"""A whole regression in compiled code, for problems that are small or have one large factor.

    design.py       the design Z and the prior as plain arrays, and products with Z
    arrangement.py  from a model's design matrix to those arrays
    condensing.py   for least squares, a few rows that stand for many
    factor.py       the posterior precision P, and its inverse by block elimination
    laplace.py      the mode, and Laplace's evidence with its gradient
    sweeps.py       VI and EP
    terms.py        the prior as a function of the hyperparameters, and the score in them
    curvature.py    the evidence's curvature in the held coefficients
    evidence.py     these as the function that `kernels.hyper` maximises
    entries.py      what Python calls; `sweep_entry.py` for VI and EP

A factor is a grouping variable, and its effects are random effects. Coefficients that are *held*
are profiled: the search maximises over them with the hyperparameters, as glmer does with the fixed
effects. The others are *free*, and are integrated out. The *evidence* is the marginal likelihood.
A row's *loss* is minus its log likelihood; its *slope* and its *curvature* τ are the first two
derivatives of that in the linear predictor η. A *link* is a family's handle: see `kernels.link`.
"""
