"""A saved fit, as a result again."""

import os

from fastapprox.results.posterior import Posterior
from fastapprox.saving import read_record


def load(path: str | os.PathLike[str]) -> Posterior:
    """Read a posterior that `Posterior.save` wrote, in this release or any earlier one.

    Nothing in the file is unpickled or evaluated.

    Parameters
    ----------
    path : str or path-like

    Returns
    -------
    Posterior

    Raises
    ------
    ValueError
        If the file is truncated or damaged, is not one of fastapprox's, or has a newer format.
    """
    return Posterior._wrap(read_record(path))
