"""A picture of an exact posterior in one or two dimensions, beside its approximations."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.model import Model, as_model
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.plot.axes import axes_or_new, labelled, legend

_LEVELS = (0.95, 0.5)


def density(
    model: Model,
    *posts: Gaussian | Iterable[Gaussian] | Mapping[str, Gaussian],
    ax: Any = None,
) -> Any:
    """A model's exact posterior, normalised on a grid, beside Gaussian approximations.

    With two parameters, each is drawn as the contours that hold 50% and 95% of its mass. The grid
    grows from the approximations until the density has died away, so it can miss a distant mode.
    Hyperparameters are integrated out, unless their posterior is improper.

    Parameters
    ----------
    model : Density or any other model
        With one or two parameters. Bounded ones are shown on their transformed scale.
    *posts : Gaussian, or a list or dict of them
        A dict's keys label them.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    if as_model(model).dim > 2:
        raise ValueError(
            f"density draws models with one or two parameters, and this one has {model.dim}. "
            "For more, fa.check(model, post) measures the approximation."
        )
    gaussians = labelled(posts, Gaussian, "posts")
    for label, q in gaussians.items():
        if q.dim != model.dim:
            raise ValueError(f"{label!r} has {q.dim} parameters, but the model has {model.dim}.")
    points, exact = _on_grid(model, list(gaussians.values()))
    ax = axes_or_new(ax)
    ax.set_xlabel(model.names[0], parse_math=False)
    if model.dim == 1:
        (x,) = points
        ax.fill_between(x, exact / np.trapezoid(exact, x), color="0.82", lw=0, label="exact")
        for label, q in gaussians.items():
            ax.plot(x, np.exp(q.logpdf(x[:, None])), label=label)
        ax.set(ylabel="density", ylim=(0, None), xlim=(x[0], x[-1]))
    else:
        ordered = np.sort(exact, axis=None)[::-1]
        heights = ordered[np.searchsorted(np.cumsum(ordered) / ordered.sum(), _LEVELS)]
        ax.contourf(*points, exact, [*heights, 2], colors=["0.88", "0.72"])
        ax.fill([], [], color="0.8", label="exact")
        angles = np.linspace(0, 2 * np.pi, 200)
        circle = np.stack([np.cos(angles), np.sin(angles)])
        for label, q in gaussians.items():
            ring = (np.diag(q.scale) if q.scale.ndim == 1 else q.scale) @ circle
            outer, inner = (q.mean[:, None] + np.sqrt(-2 * np.log1p(-m)) * ring for m in _LEVELS)
            (line,) = ax.plot(*inner, label=label)
            ax.plot(*outer, color=line.get_color(), linewidth=1)
        ax.set_ylabel(model.names[1], parse_math=False)
    legend(ax, title=None if model.dim == 1 else "50% and 95% regions")
    return ax


def _on_grid(model: Model, gaussians: list[Gaussian]) -> tuple[Array, Array]:
    """Each parameter's values at the grid's points, and the density there relative to its peak.

    The grid is sheared along the first Gaussian's correlation, as a thin ridge would slip through.
    """
    first = gaussians[0]
    shear = np.eye(model.dim)
    shear[1:, 0] = first.cov[1:, 0] / first.cov[0, 0]
    on_axes = [q.contrast(np.linalg.inv(shear)) for q in gaussians]
    low = np.min([q.mean - 3.5 * q.sd for q in on_axes], axis=0)
    high = np.max([q.mean + 3.5 * q.sd for q in on_axes], axis=0)
    for _ in range(8):
        axes = np.linspace(low, high, 801 if model.dim == 1 else 151).T
        points = np.tensordot(shear, np.stack(np.meshgrid(*axes, indexing="ij")), 1)
        with using_threads():
            loss = model._marginal_loss(first, points.reshape(model.dim, -1))
        if not np.isfinite(loss.min()):
            raise ValueError("The model's density is zero wherever posts have mass. Pass its fits.")
        exact = np.exp(loss.min() - loss).reshape(points.shape[1:])
        edges = np.array([[exact.take(e, j).max() for j in range(model.dim)] for e in (0, -1)])
        if (edges < 2e-3).all():
            break
        more = (edges >= 2e-3) * (high - low) / 4
        low = low - more[0]
        high = high + more[1]
    return points, exact
