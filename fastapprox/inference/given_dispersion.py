"""A noise sd or a shape that an earlier fit was given, which an update must not learn anew."""

from typing import Any


def given_before(prior: Any, name: str, number: float | None) -> float | None:
    """The dispersion for a batch that has none; None if it is to be learned.

    ``prior`` is a posterior of the same kind of model, and ``number`` the one value for all rows
    that it remembers, if any.
    """
    if number is not None or name in prior.hyper.names:
        return number
    raise ValueError(f"prior was fitted with a known {name}. Pass that of these rows as {name}=.")
