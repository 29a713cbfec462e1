"""A Bayesian network's credible band, inside and beyond the data.

Writes network_band.png in the current folder.
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np

import fastapprox as fa

rng = np.random.default_rng(0)
x = np.concatenate([rng.uniform(-2.5, -0.7, 40), rng.uniform(0.7, 2.5, 40)])
y = np.sin(2 * x) + 0.1 * rng.normal(size=len(x))
model = fa.Network(x, y, task="regression")

# VI warns that its band cannot be trusted away from the data, which is what the picture shows.
warnings.filterwarnings("ignore", ".*VI's band does not widen")

grid = np.linspace(-5, 5, 400)
figure, axes = plt.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
for ax, (name, method) in zip(axes, {"Laplace": fa.laplace, "VI": fa.vi}.items(), strict=True):
    post = method(model)
    near, far = (np.diff(post.predict_band(at)).mean() for at in (x, [-5.0, 5.0]))
    print(f"{name}: the band is {near:.2f} wide at the data and {far:.2f} at x = ±5")
    ax.fill_between(grid, *post.predict_band(grid).T, alpha=0.25, label="95% band of the mean")
    ax.plot(grid, post.predict(grid), label="Prediction")
    ax.plot(x, y, "k.", markersize=3, label="Data")
    ax.set(title=name, xlabel="x", ylim=(-4, 4))
axes[0].set_ylabel("y")
axes[1].legend(frameon=False)
figure.savefig("network_band.png", dpi=120)
print("Wrote network_band.png")
