"""Wald's test that several coefficients are all zero."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc

from fastapprox._arguments import check_square_size
from fastapprox._errors import warn
from fastapprox.gaussian.student import Student, joint_freedom
from fastapprox.inference.record import FitRecord
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.results.noise_tail import NoiseTail
from fastapprox.results.selection import estimable, random_levels, select

_LEAST_FREEDOM = 3  # with which a t has a covariance


class JointTest(NamedTuple):
    """What `Posterior.joint_test` returns.

    Attributes
    ----------
    statistic : float
        The squared distance of zero from the mean, in posterior sds.
    df : int
        The number of coefficients, less those that the data do not inform.
    pvalue : float
        From the chi-squared distribution; from the F one if the residuals measure a dispersion.
    """

    statistic: float
    df: int
    pvalue: float

    def __repr__(self) -> str:
        return f"JointTest(statistic={self.statistic:.4g}, df={self.df}, pvalue={self.pvalue:.3g})"


def _of_learned_noise(record: FitRecord) -> Student | None:
    """The t for which a Gaussian stands that is averaged over an uncertain noise."""
    tail = NoiseTail.of(record)
    return Student.of_draws(max(2 * tail.shape, _LEAST_FREEDOM)) if tail else None


def joint_test(record: FitRecord, term: Any) -> JointTest:
    """For the coefficients that ``term`` selects."""
    positions = select(record, term)
    check_square_size(df := len(positions), "joint_test", "Test fewer coefficients.")
    if record.covariance == "diagonal":
        warn(
            'covariance="diagonal" leaves out the correlations that this test needs, so its pvalue '
            'may be far too small. Fit with covariance="full".'
        )
    if any(np.isin(positions, levels).any() for levels in random_levels(record).values()):
        warn(
            "Group effects are shrunk towards zero, so their pvalue is too large. See their sd in "
            "post.hyper, or use fa.compare on models with and without them."
        )
    combinations = estimable(record, positions)
    if combinations is not None and not len(combinations):
        raise ValueError(
            f"{term!r:.80} is not informed by the data, so there is nothing to test. Its columns "
            "are constant, or combinations of others."
        )
    with using_threads():
        marginal = record.distribution.marginal(positions)
        if combinations is not None:
            marginal = marginal.contrast(combinations)
            df = len(combinations)
        root = marginal._square_root()
        sd = marginal.sd
        scores, _, rank, _ = np.linalg.lstsq(root / sd[:, None], marginal.mean / sd)
    if rank < df:
        raise ValueError(
            f"The covariance of these {df:,} coefficients has rank {rank:,}. Test fewer, or take "
            "more draws."
        )
    statistic = float(scores @ scores)
    if not (student := marginal._student or _of_learned_noise(record)):
        return JointTest(statistic, df, float(chdtrc(df, statistic)))
    uncorrelated = np.linalg.svd(root, full_matrices=False)[0]
    freedom = joint_freedom(student.mapped(uncorrelated).entry_freedoms(np.arange(df)))
    return JointTest(statistic, df, float(fdtrc(df, freedom, statistic * student.inflation / df)))
