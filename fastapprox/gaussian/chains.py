"""Draws that remember their Markov chains."""

from typing import Any

from fastapprox._types import Array
from fastapprox.gaussian.draws import Draws


class Chains(Draws):
    """Draws of shape (dim, chains, length), with their diagnostics."""

    _chains: Array
    _ess: Array
    _rhat: Array
    _divergences: int

    def __init__(self, chains: Array, ess: Array, rhat: Array, divergences: int) -> None:
        super().__init__(chains.reshape(len(chains), -1))
        vars(self).update(_chains=chains, _ess=ess, _rhat=rhat, _divergences=divergences)

    def __reduce__(self) -> tuple[Any, ...]:
        return Chains, (self._chains, self._ess, self._rhat, self._divergences)

    @property
    def _remarks(self) -> tuple[str, ...]:
        _, chains, length = self._chains.shape
        return (
            f"{chains} chains of {length:,} draws. The least effective sample size is "
            f"{self._ess.min():,.0f}, the greatest R-hat {self._rhat.max():.3f}, and "
            f"{self._divergences:,} trajectories diverged.",
        )
