"""Hyperparameters: their priors, the evidence's gradient in them, and the search for its peak.

    covariance.py  a level's covariance, and the evidence's score in its hyperparameters
    scoring.py     the hyperprior, and the step that a gradient calls for
    ascent.py      a quasi-Newton ascent
    mode.py        the search for the evidence's maximum, by that ascent
    peak.py        the curvature there, which gives the hyperparameters a Gaussian approximation

The last three are routines that Python can run too. A small fit has them compiled into one call,
with `kernels.engine.evidence` as the function. On large data Python runs the same lines, with a
`glm.hierarchy.evidence.Evidence`, whose docstrings say what each method must do.
"""
