"""Laplace's method and VI on exp(-z²/2) σ(20z + 4), after Bishop's PRML, figures 4.14 and 10.1.

Writes bishop.png in the current folder.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import quad
from scipy.special import log_expit

import fastapprox as fa


def log_density(z):
    return -0.5 * z**2 + log_expit(20 * z + 4)


model = fa.Density(log_density, 0.0, names=["z"])
fits = {"Laplace": fa.laplace(model), "VI": fa.vi(model)}
log_z = np.log(quad(lambda z: np.exp(log_density(z)), -10, 10, points=[-0.2])[0])

print(f"{'':8}{'mean':>8}{'sd':>8}{'log Z':>8}")
for name, post in fits.items():
    print(f"{name:8}{post.mean[0]:8.3f}{post.sd[0]:8.3f}{post.log_evidence:8.3f}")
print(f"{'Exact':24}{log_z:8.3f}")

z = np.linspace(-2, 4, 600)
curves = {"Exact": log_density(z) - log_z}
curves |= {name: post.logpdf(z[:, None]) for name, post in fits.items()}
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
for (name, log_p), colour in zip(curves.items(), ["black", "C0", "C1"], strict=True):
    left.plot(z, np.exp(log_p), color=colour, label=name)
    right.plot(z, -log_p, color=colour)
left.set(xlabel="z", ylabel="Density")
right.set(xlabel="z", ylabel="Negative log density", ylim=(-1, 30))
left.legend(frameon=False)
figure.savefig("bishop.png", dpi=120)
print("Wrote bishop.png")
