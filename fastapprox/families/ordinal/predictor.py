"""Predictions from an ordinal model's posterior."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastapprox._arguments import is_sparse
from fastapprox._immutable import immutable
from fastapprox._types import Array
from fastapprox.families.ordinal.probabilities import Cutpoints, Logits, centred_rows, of_logits
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.predicting.new_rows import NewRows
from fastapprox.glm.predicting.predictor import RegressionPredictor
from fastapprox.inference.cases import Cases, Parameters
from fastapprox.kernels.linalg import tiles
from fastapprox.kernels.runtime.threads import using_threads

_HELD = 2**22  # entries of X that are copied at once


@immutable(eq=False, kw_only=True)
class OrdinalPredictor(RegressionPredictor):
    """The linear predictor is xᵀw, and so many ``cutpoints`` stand in the intercept's place."""

    cutpoints: int

    @property
    def leading(self) -> int:
        """The cutpoints."""
        return self.cutpoints

    def predict(self, q: Gaussian, X: Any, offset: Any, groups: str) -> Array:
        """Each class's expected probability."""
        return self._from_logits(q, X, offset, groups, Logits.expected, ())

    def predict_band(self, q: Gaussian, X: Any, level: float, offset: Any, groups: str) -> Array:
        """A central interval for each class's probability."""
        return self._from_logits(q, X, offset, groups, partial(Logits.band, level=level), (2,))

    def design(self, X: Any, groups: str) -> Any:
        """With a column of zeros for each cutpoint."""
        from scipy import sparse

        columns = super().design(X, groups)[:, 1:]
        if is_sparse(columns):
            zeros = sparse.csr_array((columns.shape[0], self.cutpoints))
            return sparse.hstack([zeros, columns], format="csr")
        return np.pad(columns, ((0, 0), (self.cutpoints, 0)))

    def _from_logits(
        self,
        q: Gaussian,
        X: Any,
        offset: Any,
        groups: str,
        finish: Callable[[Logits], Array],
        shape: tuple[int, ...],
    ) -> Any:
        cutpoints = Cutpoints.of(q, self.cutpoints)

        def compute(new: NewRows) -> Array:
            out = np.empty((new.rows.n, self.cutpoints + 1, *shape))
            with using_threads():
                for part in self._parts(new):
                    out[part] = finish(
                        cutpoints.logits(*self._projected(q, new.take(part), q._centring))
                    )
            return out

        return self._over(compute, X, offset, groups)

    def _parts(self, new: NewRows) -> list[slice]:
        n = new.rows.n
        return tiles(n, step=1 + _HELD * n // (new.rows.entries + n * self.cutpoints + 1))

    def _projected(self, q: Gaussian, new: NewRows, centring: Centring) -> tuple[Any, Array, Array]:
        """Rows less the means of ``centring``, and their linear predictors' moments."""
        with np.errstate(invalid="ignore", over="ignore"):
            rows = centred_rows(new.rows.block, centring, self.cutpoints)
            return rows, *new.completed(rows.times(q._theta), q._form.row_variances(rows))

    def _moments(self, q: Gaussian, new: NewRows) -> tuple[Array, Array]:
        with using_threads():
            parts = [
                self._projected(q, new.take(part), Centring())[1:] for part in self._parts(new)
            ]
        mean, variance = np.hstack([np.empty((2, 0)), *parts])
        return mean, variance

    def _cases(self, q: Any, new: NewRows) -> Cases:
        count = self.cutpoints
        centre = q._centring.centre

        def outputs(parameters: Parameters) -> Callable[[slice], Array]:
            """xᵀw, and after it the log odds of being above each cutpoint."""
            cutpoints, slopes = np.split(parameters.theta, [count])
            at = new.at_draws(False, Centring(), 1, parameters._replace(theta=slopes))
            cutpoints = cutpoints if centre is None else cutpoints - centre @ slopes
            edges = np.vstack([np.zeros(parameters.draws), cutpoints])
            return lambda part: at(part) - edges

        return (
            super()
            ._cases(q, new)
            ._replace(
                shape=(count + 1,),
                outputs=outputs,
                means=lambda values: of_logits(values[:, 1:]),
                linear=lambda values: values[:, 0],
            )
        )
