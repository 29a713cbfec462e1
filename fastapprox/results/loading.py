"""A saved fit, as a result again."""

import os
from typing import Any

from fastapprox.results.sample import Sample
from fastapprox.results.wide_posterior import posterior_of
from fastapprox.saving import read_record


def load(path: str | os.PathLike[str]) -> Any:
    """Read a posterior that `Posterior.save` wrote, in this release or any earlier one.

    Nothing in the file is unpickled or evaluated.

    Parameters
    ----------
    path : str or path-like

    Returns
    -------
    Posterior
        Or the result of `mcmc`, if that was saved.

    Raises
    ------
    ValueError
        If the file is truncated or damaged, is not one of fastapprox's, or has a newer format.
    """
    record = read_record(path)
    return Sample._wrap(record) if record.method == "mcmc" else posterior_of(record)
