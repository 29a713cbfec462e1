"""Posteriors that no Gaussian fits, with gradients by the complex step."""

import numpy as np

import fastapprox as fa

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])  # Rubin's eight schools
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
DAYS, DEMAND = np.array([1.0, 2, 3, 4, 5, 7]), np.array([8.3, 10.3, 19, 16, 15.6, 19.8])


def density(log_density, start, **options):
    def grad(w):
        steps = (w[:, None] + 1e-30j * np.eye(w.shape[1])).reshape(-1, w.shape[1])
        return 1e30 * log_density(steps).imag.reshape(w.shape)

    return fa.Density(log_density, start, grad=grad, vectorized=True, **options)


def eight_schools():
    """Non-centred, with mu ~ N(0, 5²) and tau half-Cauchy of scale 5."""

    def log_density(w):
        mu, tau, z = w[:, :1], w[:, 1:2], w[:, 2:]
        squares = (z**2 + ((EFFECTS - mu - tau * z) / ERRORS) ** 2).sum(1)
        return -(w[:, 0] ** 2) / 50 - np.log(1 + w[:, 1] ** 2 / 25) - squares / 2

    return density(log_density, np.ones(10), bounds=[None, (0, None), *[None] * 8])


def funnel():
    """Neal's, in four dimensions."""

    def log_density(w):
        v = w[:, 0]
        return -(v**2) / 18 - 1.5 * v - (w[:, 1:] ** 2).sum(1) * np.exp(-v) / 2

    return density(log_density, np.ones(4))


def oxygen_log_density(w):
    """A (1 - exp(-k t)) through six points, with the noise sd integrated out under 1 / sd."""
    return -3 * np.log(((DEMAND - w[:, :1] * (1 - np.exp(-w[:, 1:] * DAYS))) ** 2).sum(1))


def oxygen():
    """Its rate has a long shelf, far from the mode."""
    return density(oxygen_log_density, [20, 0.5], bounds=[(0, 60), (0, 6)], names=["A", "k"])
