"""A posterior's draws, in the form that ArviZ reads."""

from typing import Any

from fastapprox._errors import require
from fastapprox._types import Array
from fastapprox.inference.record import FitRecord


def to_xarray(record: FitRecord, sample: Array) -> Any:
    """Draws of shape (chains, draws, dim) as ``w``, and ``constrained`` if a density has bounds.

    Names are coordinates, not variables, since netCDF and ArviZ 1 refuse a variable named "a/b",
    and a coefficient may well be called "draw".
    """
    xarray = require("xarray", "xarray")
    variables = {"w": (("chain", "draw", "parameter"), sample)}
    coordinates = {
        "chain": range(len(sample)),
        "draw": range(sample.shape[1]),
        "parameter": list(record.names),
    }
    if bounded := record.predictor.constrained_names():
        values = record.predictor.constrain(sample)[..., list(bounded)]
        variables["constrained"] = ("chain", "draw", "bounded"), values
        coordinates["bounded"] = list(bounded.values())
    attributes = {
        "inference_library": "fastapprox",
        "method": record.method,
        "covariance": record.covariance,
        "log_evidence": record.log_evidence,
        "converged": int(record.converged),  # netCDF has no booleans
    }
    return xarray.Dataset(variables, coordinates, attributes)
