"""Which of a posterior's coefficients belong to a name, a term or a column."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from fastapprox._arguments import listing
from fastapprox._types import Array
from fastapprox.inference.names import Names
from fastapprox.tabular.encoding import TermEncoding
from fastapprox.tabular.factors import Factor

if TYPE_CHECKING:
    from fastapprox.results.posterior import Posterior

_RATIOS = {"Logistic": "odds ratio", "Softmax": "odds ratio", "Poisson": "rate ratio"}


def exp_label(post: "Posterior") -> str:
    """What the exponential of a coefficient is called."""
    return _RATIOS.get(post._predictor.model_name, "exp(mean)")


def intercepts(post: "Posterior") -> Array:
    """Their positions, one for each linear predictor."""
    names = post._names
    if isinstance(names, Names) and names.intercept:
        return np.arange(0, post.dim, names.width + 1)
    return np.arange(0)


def _terms(post: "Posterior") -> Iterator[tuple[Sequence[Factor], bool, Array]]:
    """Each term's factors, whether it is random, and its positions."""
    names, encoding = post._names, getattr(post._predictor, "encoding", None)
    if isinstance(names, Names) and isinstance(encoding, TermEncoding):
        blocks, start = np.arange(post.dim).reshape(len(names.blocks), -1), int(names.intercept)
        for i, term in enumerate((*encoding.terms, *zip(encoding.random))):
            width = prod(len(factor.names) for factor in term)
            yield term, i >= len(encoding.terms), blocks[:, start : start + width].ravel()
            start += width


def random_levels(post: "Posterior") -> dict[str, Array]:
    """The positions of each random factor's levels."""
    return {term[0].name: positions for term, random, positions in _terms(post) if random}


def select(post: "Posterior", terms: Any) -> Array:
    """The positions that ``terms`` asks for, in its order, each once."""
    wanted = list(terms) if isinstance(terms, Iterable) and not isinstance(terms, str) else [terms]
    if not wanted or not all(isinstance(term, str) and term for term in wanted):
        raise TypeError(f"terms must be a name or a list of names, not {terms!r:.80}.")
    positions = np.concatenate([_match(post, term) for term in wanted])
    return positions[np.sort(np.unique(positions, return_index=True)[1])]


def _match(post: "Posterior", wanted: str) -> Any:
    """The first reading of ``wanted`` that finds anything, from the strictest to the loosest."""
    names = post._spelled
    # A softmax model has each column once for each class, behind that class's label.
    heads = dict.fromkeys(["", *getattr(post._names, "blocks", ())])
    spellings = tuple(head + wanted for head in heads)
    if found := [post._index[name] for name in spellings if name in post._index]:
        return found
    terms = [(factors, positions) for factors, _, positions in _terms(post)]
    if found := [i for factors, at in terms if wanted in _spellings(factors) for i in at]:
        return sorted(found)
    # Such as a network's "W1", or the "site" of dummies made beforehand; but "x1" is not "x10".
    for ends in ("[", "_:."):
        starts = tuple(name + end for name in spellings for end in ends)
        if found := [i for i, name in enumerate(names) if name.startswith(starts)]:
            return found
    choices = [":".join(f.name for f in factors) for factors, _ in terms] or names
    close = get_close_matches(wanted, choices[:1000], n=1)
    raise ValueError(
        f"terms has {wanted!r}, which matches no coefficient. The model has {listing(choices)}."
        + (f" Is {close[0]!r} meant?" if close else "")
    )


def _spellings(factors: Sequence[Factor]) -> set[str]:
    """A term as the formula wrote it, and by its columns alone: ``C(a):log(x)`` and ``a:x``."""
    columns = (name for factor in factors for name in factor.source.columns)
    return {":".join(factor.name for factor in factors), ":".join(dict.fromkeys(columns))}
