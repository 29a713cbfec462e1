"""Priors as users state them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._arguments import as_flag, as_vector
from fastapprox._labelled import Labelled, by_label, labels_of
from fastapprox._types import Array
from fastapprox.gaussian.block_diagonal import Blocks
from fastapprox.kernels.runtime.jit import frozen

_WIDEST = 1e150  # whose square, and its inverse, float64 still holds


def _scalar_or_vector(value: ArrayLike, name: str) -> Any:
    if isinstance(value, int | float) and abs(value) < _WIDEST:
        return float(value)
    vector = as_vector(value, name)
    return frozen(vector) if np.ndim(value) else float(vector[0])


class _PerColumn:
    """A prior whose arguments may hold a value for each column, under that column's label."""

    _labels: Mapping[str, tuple[Hashable, ...] | None] = {}
    _blocks: Blocks = ()  # in a prior that a fit reports, the columns that correlate

    def _keep_labels(self, **arguments: Any) -> None:
        vars(self)["_labels"] = {name: labels_of(value) for name, value in arguments.items()}

    def _ordered(self, argument: str, names: Callable[[], Sequence[str]]) -> Any:
        """An argument's values in the order of the names, which are spelled only if needed."""
        value = getattr(self, argument)
        labels = self._labels.get(argument)
        if labels is None:
            return value
        order = by_label(
            Labelled(np.arange(len(value)), labels), names(), f"The prior's {argument}"
        )
        return [value[int(position)] for position in order]


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Normal(_PerColumn):
    """Independent normal priors on the slopes.

    The one that a fit reports as ``post.prior`` also holds any correlations that the fit's prior
    had. Its ``sd`` are then the marginal sds.

    Parameters
    ----------
    mean, sd : float or array_like
        One value for all columns, or one for each. A Series is matched by label.
    autoscale : bool
        Divide both by each column's scale, so that its units do not matter.
    """

    mean: Any
    sd: Any
    autoscale: bool

    def __init__(
        self, mean: ArrayLike = 0.0, sd: ArrayLike = 1.0, *, autoscale: bool = False
    ) -> None:
        self._keep_labels(mean=mean, sd=sd)
        mean = _scalar_or_vector(mean, "mean")
        sd = _scalar_or_vector(sd, "sd")
        bad = (sd < 1 / _WIDEST) | (sd > _WIDEST)
        if bad if isinstance(sd, float) else bad.any():
            at = np.argmax(bad)
            raise ValueError(
                f"sd must be positive, between 1e-150 and 1e150, but is {np.ravel(sd)[at]} at "
                f"position {at}. For no prior at all, use fa.Flat()."
            )
        vars(self).update(mean=mean, sd=sd, autoscale=as_flag(autoscale, "autoscale"))

    @classmethod
    def _unchecked(
        cls, mean: Array, sd: Array, autoscale: bool = False, blocks: Blocks = ()
    ) -> "Normal":
        """As a fit reports it: the checks would refuse flat slopes beside learned ones."""
        normal = object.__new__(cls)
        mean = frozen(mean) if mean.ndim else mean.item()
        sd = frozen(sd) if sd.ndim else sd.item()
        vars(normal).update(mean=mean, sd=sd, autoscale=autoscale, _blocks=blocks)
        return normal

    def _mapped(self, move: Callable[[Array], Array], blocks: Blocks) -> "Normal":
        """On other columns, to which ``move`` takes a value for each of these."""
        mean, sd = (move(v) if np.ndim(v) else np.asarray(v) for v in (self.mean, self.sd))
        return Normal._unchecked(mean, sd, self.autoscale, blocks)

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=8):
            text = f"mean={self.mean}, sd={self.sd}"
        if self.autoscale:
            text += ", autoscale=True"
        return f"Normal({text}) with correlations" if self._blocks else f"Normal({text})"


@dataclass(frozen=True)
class Flat:
    """The improper uniform prior.

    `laplace` then gives the maximum-likelihood fit and its standard errors. It adds nothing to
    ``loss``, and makes every evidence NaN.
    """


@dataclass(frozen=True, init=False, repr=False)
class LearnedNormal(_PerColumn):
    """Zero-mean normal priors whose sds are learned, and averaged over as group sds are.

    Parameters
    ----------
    groups : sequence, optional
        A label for each column; columns with one label share an sd, and those labelled None keep
        the default prior. By default all columns share one sd. A Series is matched by its index.
    autoscale : bool
        Divide the shared sd by each column's scale, so that its units do not matter.
    """

    groups: tuple[Hashable, ...] | None
    autoscale: bool

    def __init__(
        self, *, groups: Iterable[Hashable] | None = None, autoscale: bool = False
    ) -> None:
        self._keep_labels(groups=groups)
        if groups is not None:
            if isinstance(groups, str | dict | set) or not isinstance(groups, Iterable):
                raise TypeError(f"groups must list one label for each column, not {groups!r:.80}.")
            groups = tuple(groups.tolist() if isinstance(groups, np.ndarray) else groups)
            if not all(isinstance(label, Hashable) for label in groups):
                raise TypeError("groups must list one label for each column, not lists of columns.")
        vars(self).update(groups=groups, autoscale=as_flag(autoscale, "autoscale"))

    def __repr__(self) -> str:
        groups = "None" if self.groups is None else f"{self.groups!r:.60}"
        return f"LearnedNormal(groups={groups}, autoscale={self.autoscale})"


@dataclass(frozen=True, eq=False, init=False, repr=False)
class SpikeSlab(_PerColumn):
    """Each slope is zero, or else normal with mean zero. Only `ep` fits it.

    ``post.inclusion`` then has each coefficient's probability of not being zero.

    Parameters
    ----------
    expected : float
        How many of the slopes are expected not to be zero, before seeing the data.
    sd : float or array_like
        Of a slope that is not zero: one value for all columns, or one for each.
    autoscale : bool
        Divide ``sd`` by each column's scale, and for `Linear` multiply it by the sd of ``y``, so
        that units do not matter.
    """

    expected: float
    sd: Any
    autoscale: bool
    # As a fit reports it, it covers all columns: those that are sure to be normal have these too.
    mean: Any = 0.0
    _probability: Array | None = None

    def __init__(self, expected: float = 5, sd: ArrayLike = 1.5, autoscale: bool = True) -> None:
        if isinstance(expected, bool) or not (
            isinstance(expected, Real) and 1e-9 < expected < 1e18
        ):
            raise ValueError(
                f"expected must be one positive number, not {expected!r:.60}: how many slopes are "
                "not zero."
            )
        vars(self).update(vars(Normal(0.0, sd, autoscale=autoscale)), expected=expected)

    @classmethod
    def _unchecked(
        cls, mean: Array, sd: Array, probability: Array, blocks: Blocks = ()
    ) -> "SpikeSlab":
        """As a fit reports it, with each column's probability of not being zero."""
        prior = object.__new__(cls)
        expected = round(float(probability[probability < 1].sum()), 9)
        vars(prior).update(vars(Normal._unchecked(mean, sd, blocks=blocks)))
        vars(prior).update(expected=expected, _probability=frozen(probability))
        return prior

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=8):
            return (
                f"SpikeSlab(expected={self.expected:g}, sd={self.sd}, autoscale={self.autoscale})"
            )


@dataclass(frozen=True)
class GroupPrior:
    """The prior on the sds and correlations of group effects.

    Parameters
    ----------
    scale : float
        Each group sd is exponential with this mean.
    lkj : float
        Each correlation matrix is LKJ with this shape. 1 is uniform, and more favours weak
        correlations.
    autoscale : bool
        Divide a slope's ``scale`` by its column's, and for `Linear` multiply by the sd of ``y``,
        so that units do not matter.
    """

    scale: float = 1.0
    lkj: float = 2.0
    autoscale: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("scale", "lkj"):
            value = getattr(self, name)
            if not (isinstance(value, Real) and 1 / _WIDEST < float(value) < _WIDEST):
                raise ValueError(
                    f"{name} must be one positive number, not {value!r:.60}. For no prior on the "
                    "group sds, pass group_prior=fa.Flat()."
                )
        as_flag(self.autoscale, "autoscale")
