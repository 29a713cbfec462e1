"""Rows to predict, and their linear predictors: as Gaussians, and at draws."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from fastapprox._arguments import FILL_OR_DROP, check_size
from fastapprox._types import Array
from fastapprox.design.inputs import refuse_non_finite
from fastapprox.design.local import LocalRows
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.exchangeable import coupling
from fastapprox.glm.building.groups import NewLevel, correlation_names, sd_names
from fastapprox.inference.cases import Parameters
from fastapprox.priors.level_covariance import covariance_from
from fastapprox.tabular.groups import GroupTerm


class NewLevels(NamedTuple):
    """The rows whose level a group term has not seen.

    Attributes
    ----------
    term : GroupTerm
    prior : NewLevel
    codes : ndarray of shape (n,)
        The same for rows of one new level, and -1 for the other rows.
    values : ndarray of shape (n, effects)
        What each effect multiplies; zero for the other rows.
    """

    term: GroupTerm
    prior: NewLevel
    codes: Array
    values: Array

    def covariances(self, parameters: Parameters) -> Array:
        """Of one level's effects under each draw of the hyperparameters: (draws, effects, effects).

        If those were not learned, the first axis has one entry.
        """
        hyper = parameters.hyper
        if not hyper.keys() >= set(sd_names(self.term)):
            return self.prior.covariance[None]
        sds = np.transpose([hyper[name] for name in sd_names(self.term)])
        correlations = np.transpose([hyper[name] for name in correlation_names(self.term)])
        return covariance_from(sds, correlations)

    def draw(self, parameters: Parameters, predictors: int) -> Array:
        """Of shape (levels, effects, predictors, draws), each under its own covariance."""
        if parameters.at_mean:
            return np.tile(self.prior.mean[None, :, None, None], (predictors, 1))
        levels = min(self.codes.max() + 1, parameters.levels or len(self.codes))
        q = len(self.prior.mean)
        check_size((levels, q * predictors * parameters.draws), "New levels", "Pass fewer.")
        white = parameters.rng.standard_normal((levels, q, predictors, parameters.draws))
        if predictors > 1:
            white = np.linalg.cholesky(coupling(predictors)) @ white
        variances, axes = np.linalg.eigh(self.covariances(parameters))
        roots = axes * np.sqrt(np.maximum(variances, 0))[:, None]
        return np.einsum("sab,lbms->lams", roots, white) + self.prior.mean[:, None, None]


class NewRows(NamedTuple):
    """Rows as a regression reads them.

    Attributes
    ----------
    rows : LocalRows
        Not centred, and with no intercept.
    offset : ndarray or None
    levels : tuple of NewLevels
    names : tuple of str or None
        Of the columns, for messages.
    first : int
        The number of the first row, for messages.
    """

    rows: LocalRows
    offset: Array | None
    levels: tuple[NewLevels, ...]
    names: Sequence[str] | None
    first: int = 0

    def take(self, part: slice) -> "NewRows":
        """Some of them."""
        return NewRows(
            LocalRows(self.rows.block.ready(part)),
            None if self.offset is None else self.offset[part],
            tuple(n._replace(codes=n.codes[part], values=n.values[part]) for n in self.levels),
            self.names,
            self.first + part.start,
        )

    def refuse(self) -> NoReturn:
        """Say why a linear predictor is not finite."""
        refuse_non_finite(self.rows, self.names, self.first)
        raise ValueError(f"X has values so large that predictions overflow. {FILL_OR_DROP}")

    def completed(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """From the coefficients' part of the moments to the whole, as a `Family` takes them."""
        if np.count_nonzero(np.isfinite(mean)) < mean.size:
            self.refuse()
        predictors = mean.shape[1]
        if self.offset is not None:
            mean += self.offset[:, None]
        for _, prior, _, values in self.levels:
            mean += (values @ prior.mean)[:, None]
            spread = np.vecdot(values @ prior.covariance, values)
            variance += np.multiply.outer(spread, coupling(predictors).squeeze())
        return mean[:, 0] if predictors == 1 else mean, variance

    def averaged_under_log(self) -> "NewRows":
        """With log E[exp(effect)] in the offset, in place of each new level."""
        mean, variance = self.completed(np.zeros((self.rows.n, 1)), np.zeros(self.rows.n))
        return self._replace(offset=mean + variance / 2, levels=())

    def at_draws(
        self, intercept: bool, centring: Centring, predictors: int, parameters: Parameters
    ) -> Callable[[slice], Array]:
        """A function that gives some rows' linear predictors, as (rows, predictors, draws)."""
        rows = self.rows.centred(intercept, centring.centre, centring.far)
        bias, slopes = rows.inward(parameters.theta, predictors)
        effects = [new.draw(parameters, predictors) for new in self.levels]

        def at(part: slice) -> Array:
            with np.errstate(invalid="ignore", over="ignore"):
                if part.start == part.stop:
                    return np.empty((0, predictors, parameters.draws))
                eta = (
                    rows.block.ready(part)
                    .times(bias, slopes)
                    .reshape(-1, predictors, parameters.draws)
                )
                if not np.isfinite(eta[..., 0]).all():
                    self.refuse()
                if self.offset is not None:
                    eta += self.offset[part, None, None]
                for new, drawn in zip(self.levels, effects, strict=True):
                    eta += np.einsum(
                        "na,nams->nms", new.values[part], drawn[new.codes[part] % len(drawn)]
                    )
                return eta

        return at
