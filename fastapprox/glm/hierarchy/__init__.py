"""Learning a regression's hyperparameters θ, and averaging over them.

    evidence.py      log p(y | θ) + log p(θ) and its gradient, as every other file sees it
    mode.py          the search for its maximum
    peak.py          its curvature there, which gives θ a Gaussian approximation
    mixture.py       the fits at points around the mode, as one Gaussian
    confidence.py    intervals for a θ that has no prior, and so is not averaged over
    hierarchical.py  those steps in turn

`passes.py`, `marginal.py` and `joint_mode.py` evaluate the evidence by passes over the rows, and
`glm.compiled` does it in kernels.
"""
