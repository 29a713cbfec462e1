"""The prior as a function of its hyperparameters, and the evidence's score in them.

Each learned term is a number of levels, whose effects have one covariance: see `hyper.covariance`.
"""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.engine.design import Design, Prior
from fastapprox.kernels.engine.laplace import Fitted
from fastapprox.kernels.hyper.covariance import Whitening, level_score, whitening
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import add_multiple, plus

# The columns of a term's row in `Terms.layout`.
KIND, EFFECTS, LEVELS, FIRST_VALUE, VALUES, FIRST_POSITION = range(6)


class Terms(NamedTuple):
    """The learned terms, of which the first is the leading factor's if there is one.

    Attributes
    ----------
    layout : ndarray of shape (terms, 6)
        For each, its kind of covariance; its numbers of effects and levels; where its
        hyperparameters begin, and their number; and where its coefficients begin. Those come
        effect by effect.
    inverse_bases : ndarray
        Each term's, in the corner of a square.
    units : ndarray
        What each coefficient of the core is divided by before its term's covariance applies.
    known_precision, known_mean : ndarray
        The core's prior, where no term has a part.
    """

    layout: Array
    inverse_bases: Array
    units: Array
    known_precision: Array
    known_mean: Array


class Sums(NamedTuple):
    """The evidence and its derivatives. They add up over parts of the data that share no level.

    Attributes
    ----------
    log_evidence, log_constant : float
        As in `Fitted`, and from `prior_at`.
    held_gradient, held_precision : ndarray
        As in `Fitted`.
    gradient, information, informed, coupling : ndarray
        As in `Score`.
    """

    log_evidence: float
    log_constant: float
    held_gradient: Array
    held_precision: Array
    gradient: Array
    information: Array
    informed: Array
    coupling: Array


@routine
def _whitening(terms: Terms, term: int, values: Array) -> Whitening:
    layout = terms.layout[term]
    basis = np.empty((layout[EFFECTS], layout[EFFECTS]))
    for a in range(len(basis)):
        for b in range(len(basis)):
            basis[a, b] = terms.inverse_bases[term, a, b]
    return whitening(layout[KIND], basis, values[layout[FIRST_VALUE] :][: layout[VALUES]])


@routine
def prior_at(design: Design, terms: Terms, values: Array) -> tuple[Prior, float]:
    """The prior for these values, and the part of its log density's constant that they change."""
    level = np.empty((design.effects, design.effects))
    core = terms.known_precision.copy()
    first_in_core = design.effects * design.level_count
    log_constant = 0.0
    for term, layout in enumerate(terms.layout):
        white = _whitening(terms, term, values)
        levels = layout[LEVELS]
        first = layout[FIRST_POSITION] - first_in_core
        log_constant -= levels * white.log_det
        for a in range(layout[EFFECTS]):
            for b in range(layout[EFFECTS]):
                precision = 0.0
                for row in white.matrix:
                    precision += row[a] * row[b]
                if first < 0:  # the leading factor's term
                    level[a, b] = precision
                    continue
                for j in range(levels):
                    c = first + a * levels + j
                    d = first + b * levels + j
                    core[c, d] = precision / (terms.units[c] * terms.units[d])
    return Prior(level, core, terms.known_mean), log_constant


@routine
def _moments(design: Design, terms: Terms, term: int, fitted: Fitted) -> tuple[Array, Array, Array]:
    """A term's means, corrected means and covariances, in its units and with the levels last."""
    q = terms.layout[term, EFFECTS]
    levels = terms.layout[term, LEVELS]
    first = terms.layout[term, FIRST_POSITION]
    own = fitted.sites.w[first : first + q * levels].copy()
    corrected = plus(own, -2.0, fitted.shift[first : first + q * levels]).reshape((q, levels))
    means = own.reshape((q, levels))
    first -= design.effects * design.level_count
    if first < 0:  # the leading factor's term
        return means, corrected, fitted.covariances.panel[:q]
    covariances = np.empty((q, q, levels))
    for a in range(q):
        for j in range(levels):
            c = first + a * levels + j
            means[a, j] /= terms.units[c]
            corrected[a, j] /= terms.units[c]
            for b in range(q):
                d = first + b * levels + j
                units = terms.units[c] * terms.units[d]
                covariances[a, b, j] = fitted.covariances.core[c, d] / units
    return means, corrected, covariances


@routine
def sums_of(
    design: Design, terms: Terms, values: Array, fitted: Fitted, log_constant: float
) -> Sums:
    """From a fit under the prior that `prior_at` gave. A value that no term has is a dispersion."""
    count = len(values)
    gradient = np.zeros(count)
    information = np.zeros(count)
    informed = np.zeros(count)
    coupling = np.zeros((count, count))
    if count:
        gradient[-1], information[-1], informed[-1] = fitted.dispersion
    for term, layout in enumerate(terms.layout):
        means, corrected, covariances = _moments(design, terms, term, fitted)
        score = level_score(_whitening(terms, term, values), means, corrected, covariances)
        first = layout[FIRST_VALUE]
        for k in range(layout[VALUES]):
            gradient[first + k] = score.gradient[k]
            information[first + k] = score.information[k]
            informed[first + k] = score.informed[k]
            add_multiple(coupling[first + k, first:], 1.0, score.coupling[k])
    return Sums(
        fitted.log_evidence,
        log_constant,
        fitted.held_gradient,
        fitted.held_precision,
        gradient,
        information,
        informed,
        coupling,
    )
