"""The regression models, one likelihood in each file. Importing one enters it in `FAMILIES`."""

from fastapprox.families.gamma import Gamma
from fastapprox.families.linear import Linear
from fastapprox.families.logistic import Logistic
from fastapprox.families.negative_binomial import NegativeBinomial
from fastapprox.families.ordinal.model import Ordinal
from fastapprox.families.poisson import Poisson
from fastapprox.families.probit import Probit
from fastapprox.families.softmax import Softmax
from fastapprox.glm.likelihoods.family import FAMILIES

__all__ = [
    "FAMILIES",
    "Gamma",
    "Linear",
    "Logistic",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "Probit",
    "Softmax",
]
