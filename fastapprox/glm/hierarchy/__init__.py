"""Learning a regression's hyperparameters θ, and averaging over them.

    evidence.py      log p(y | θ) + log p(θ) and its gradient, as every other file sees it
    (kernels.hyper)  the search for its maximum, and its curvature there: a Gaussian for θ
    axes.py          that Gaussian's axes, and which of them are wide enough to need quadrature
    components.py    the fit at each point of the quadrature
    mixture.py       the choice of that rule; and those fits, as one Gaussian
    balanced.py      in place of quadrature, where the evidence is noisy: a model of its shape
    confidence.py    intervals for a θ that has no prior, and so is not averaged over
    hierarchical.py  those steps in turn

`passes.py`, `marginal.py` and `joint_mode.py` evaluate the evidence by passes over the rows, and
`glm.compiled` does it in kernels. `steered.py` spares most of the factors where those are costly,
and `continuation.py` some of the sweeps. `dispersion_score.py` has the gradient in a dispersion.
`total_covariance.py` has what an emulator of the evidence starts from, and `debiased.py` the cheap
fits that may train it. `on_grid.py` serves plots.

`level_correction.py` adds what VI lacks, by `level_quadrature.py`, and what EP lacks:

    groupings.py     the level of each row, and which factors are nested
    own_parts.py     the part of their linear predictors that a level's rows share
    factorised.py    the integral over that part
    nesting.py       the messages between nested levels, which `mehler.py` computes

What the evidence integrates over depends on the method:

    a quadratic loss            all coefficients, exactly; under flat priors that is REML
    VI and EP                   all coefficients
    Laplace, no group effects   all coefficients; but none, for a lone flat dispersion
    Laplace, group effects      those, with the fixed effects *held*, or profiled, as in glmer.
                                If θ has a prior, θ is scored with these integrated out too.
"""
