"""Fast Laplace, variational and EP inference on CPU."""

from fastapprox import _checkout  # noqa: F401
from fastapprox._errors import ConvergenceWarning, FitError
from fastapprox.assess.check import check
from fastapprox.assess.compare import compare
from fastapprox.assess.divergences import cross_entropy, entropy, kl_divergence
from fastapprox.assess.elbo import elbo
from fastapprox.assess.loo import loo
from fastapprox.density.curve.model import Curve
from fastapprox.density.model import Density
from fastapprox.families.gamma import Gamma
from fastapprox.families.linear import Linear
from fastapprox.families.logistic import Logistic
from fastapprox.families.negative_binomial import NegativeBinomial
from fastapprox.families.ordinal.model import Ordinal
from fastapprox.families.poisson import Poisson
from fastapprox.families.probit import Probit
from fastapprox.families.softmax import Softmax
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.methods import ep, fit, laplace, vi
from fastapprox.network.model import Network
from fastapprox.priors.stated import Flat, GroupPrior, LearnedNormal, Normal, SpikeSlab
from fastapprox.results.loading import load
from fastapprox.results.posterior import Posterior
from fastapprox.sampling import mcmc
from fastapprox.scipy_method import scipy_laplace

__version__ = "0.1.0"
__all__ = [
    "ConvergenceWarning",
    "Curve",
    "Density",
    "FitError",
    "Flat",
    "Gamma",
    "Gaussian",
    "GroupPrior",
    "LearnedNormal",
    "Linear",
    "Logistic",
    "NegativeBinomial",
    "Network",
    "Normal",
    "Ordinal",
    "Poisson",
    "Posterior",
    "Probit",
    "Softmax",
    "SpikeSlab",
    "check",
    "compare",
    "cross_entropy",
    "elbo",
    "entropy",
    "ep",
    "fit",
    "kl_divergence",
    "laplace",
    "load",
    "loo",
    "mcmc",
    "scipy_laplace",
    "vi",
]
