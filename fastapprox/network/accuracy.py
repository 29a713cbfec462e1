"""What `fit` does with a network."""

from collections.abc import Sequence

from fastapprox.inference.accuracy import NO_ERROR, Accuracy, MeanError
from fastapprox.inference.model import Fit


class NetworkAccuracy(Accuracy):
    """Weights have a mode for each ordering of the units, so their exact means are no target.

    Laplace's fit predicts by the network linearised at the mode, for which the mode is the centre.
    """

    def laplace_error(self, fit: Fit, limit: float) -> MeanError:
        """None that another method would mend."""
        return NO_ERROR

    def better_methods(self, laplace: Fit) -> Sequence[str]:
        """None. Even short of its mode, Laplace's fit has the better bands."""
        return ()
