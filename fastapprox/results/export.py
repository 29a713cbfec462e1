"""A posterior's draws, in the form that ArviZ reads."""

from typing import TYPE_CHECKING, Any

from fastapprox._arguments import as_count
from fastapprox._errors import require
from fastapprox._types import Seed

if TYPE_CHECKING:
    from fastapprox.results.posterior import Posterior


def to_xarray(post: "Posterior", draws: int, seed: Seed) -> Any:
    """One chain of independent draws: ``w``, and ``constrained`` if a density has bounds.

    Names are coordinates, not variables, since netCDF and ArviZ 1 refuse a variable named "a/b",
    and a coefficient may well be called "draw".
    """
    xarray = require("xarray", "xarray")
    sample = post.sample(as_count(draws, "draws"), seed)[None]
    variables = {"w": (("chain", "draw", "parameter"), sample)}
    coordinates = {"chain": [0], "draw": range(draws), "parameter": list(post.names)}
    if bounded := post._predictor.constrained_names():
        values = post._predictor.constrain(sample)[..., list(bounded)]
        variables["constrained"] = ("chain", "draw", "bounded"), values
        coordinates["bounded"] = list(bounded.values())
    attributes = {
        "inference_library": "fastapprox",
        "method": post.method,
        "covariance": post.covariance,
        "log_evidence": post.log_evidence,
        "converged": int(post.converged),  # netCDF has no booleans
    }
    return xarray.Dataset(variables, coordinates, attributes)
