"""Integration of a Gaussian posterior over its hyperparameters.

Each principal axis of the hyperparameters' posterior is either narrow or wide. Along a narrow one
the coefficients' mean is linear and the density Gaussian. The wide ones take one of these rules,
whose `nodes.py` are fits:

    quadrature.py   a lattice for one or two axes, and a composite design for more
    emulation.py    a model of the density, which a few fits train and further fits test
    sampling.py     importance sampling, or Markov chains if too few of its points count

`rules.py` chooses between quadrature and sampling, where no emulator serves.
"""
