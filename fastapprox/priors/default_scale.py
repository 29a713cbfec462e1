"""The default prior's scale, which is learned where the data cannot pin each coefficient."""

from collections.abc import Sequence

from fastapprox._immutable import immutable
from fastapprox.priors.hyperparameters import Hyperparameter, Scale


@immutable()
class DefaultScale(Scale):
    """The log sd of the slopes whose prior was left to the library."""

    floor_stands_for_zero = False

    def at_limit(self, upper: bool) -> str:
        """Its limits are part of the default prior, so to end on one is no fault."""
        return "At a limit of the range in which it is learned: {}."


def is_default_alone(hyperparameters: Sequence[Hyperparameter]) -> bool:
    """Whether the default prior's scale is all that there is to learn."""
    return len(hyperparameters) == 1 and isinstance(hyperparameters[0], DefaultScale)
