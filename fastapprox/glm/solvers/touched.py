"""With most columns empty, as hashed ones are: fit the others, and leave those their prior."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.local import LocalRows
from fastapprox.design.pattern import Pattern
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.sparse import Sparse
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Method, Solved, Warm
from fastapprox.glm.solvers.sparse import SparseSolver
from fastapprox.inference.settings import Settings
from fastapprox.priors.prior import GaussianPrior


def is_mostly_untouched(objective: Regression, pattern: Pattern) -> bool:
    """Whether `TouchedSolver` serves and pays. What is learned depends on all columns."""
    plain = not (objective.hyperparameters or objective.levels or objective.flat_slopes)
    few = 1 < len(pattern.order) < pattern.dim / 2
    plain = plain and not len(objective.prior.held)
    return plain and few and objective.predictors == 1 and objective.rows.in_memory


@dataclass(frozen=True)
class _Names(Sequence[str]):
    names: Sequence[str]
    kept: Array

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: Any) -> Any:
        return self.names[self.kept[index]]


class TouchedSolver(SparseSolver):
    """The sparse solver, on the coefficients that have a place in the pattern."""

    def run(
        self, method: Method, objective: Regression, settings: Settings, warm: Warm | None
    ) -> Solved:
        """Apply a method to the small problem, and put its answer beside the prior's."""
        rows = objective.rows
        prior = objective.prior
        pattern = self.pattern
        split = prior.precision.split(rows.shift)
        assert isinstance(rows, LocalRows) and split is not None
        if len(split.weights):  # a term of low rank ties all columns together
            return super().run(method, objective, settings, warm)
        kept = np.sort(pattern.order)
        narrow_rows = rows.narrowed(kept)
        narrow = replace(pattern, dim=len(kept), order=np.searchsorted(kept, pattern.order))

        whole = Sparse.from_gram(pattern, np.zeros(pattern.length), split, rows.shift)
        precision = Sparse(
            narrow, whole.values, whole.thin, np.zeros(0), narrow_rows.shift
        ).knowing(
            log_det=prior.precision.log_det - float(np.log(whole.apart).sum()),
            variances=prior.precision.variances()[kept],
        )
        small = Regression(
            replace(objective.likelihood, rows=narrow_rows),
            objective.extent[kept],
            _Names(objective.names, kept),
            Centring(),
            GaussianPrior(
                prior.mean[kept], precision, None if prior.sd is None else prior.sd[kept]
            ),
        )
        start = None if settings.start is None else settings.start[kept]
        fit, warm = method(small, SparseSolver(narrow), replace(settings, start=start), warm)
        assert isinstance(fit.form, Sparse)
        form = fit.form.widened(pattern, whole.apart, rows.shift)
        mean = prior.mean.copy()
        mean[kept] = fit.mean
        return Solved(replace(fit, mean=mean, form=form), warm)
