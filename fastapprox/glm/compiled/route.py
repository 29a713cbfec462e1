"""Which fits are compiled: those that the kernels serve, and are predicted to make faster."""

from fastapprox._errors import FitError
from fastapprox.glm.compiled.evidence import CompiledEvidence
from fastapprox.glm.compiled.plain import fit_plain
from fastapprox.glm.compiled.structure import Structure
from fastapprox.glm.fitting.least_squares import is_worth_condensing
from fastapprox.glm.hierarchy.hierarchical import find_peak, fit_around
from fastapprox.glm.hierarchy.joint_mode import is_joint_mode_enough
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels.runtime.threads import limit_blas

# Times are in nanoseconds, for one factorisation and one pass over the rows.
_PYTHON = 2.5e5  # what passes spend outside their kernels, in a step of Newton's method
_PYTHON_IN_A_TRIAL = 1.5e6  # and in a sweep, or a step of a fit that learns something
_ROW_BY_PASSES = 100  # a row's own time there, if it has group effects
# Where passes have a short cut, the time up to which the kernels are still the faster.
_BEFORE_SHORT_CUT = 4e5
# The same for VI and EP with hyperparameters, where passes take twice the work, on two threads.
_LEARNING_SWEEPS = 6e6

# The entries of a dense factor, or of its columns for the core, at which BLAS wakes its threads.
# That takes milliseconds, and they have little to do here.
_WAKES_BLAS = 4096


def _is_served(objective: Regression, settings: Settings) -> bool:
    """Whether the loss is convex in one linear predictor, in memory, under a Gaussian prior."""
    family = objective.likelihood.family
    plain = type(objective) is Regression and family.predictors == 1 and family.convex
    exact = settings.covariance in ("auto", "full") and settings.draws is None
    return plain and exact and objective.rows.in_memory and not objective.terms.spiked


def _is_faster(objective: Regression, structure: Structure, method: str, tol: float) -> bool:
    """The kernels have one thread and a dense core, where passes have tuned and threaded ones."""
    n = objective.rows.n
    sparse = structure.sparse_slots
    dense = objective.rows.p - objective.levels
    leading = structure.effects * structure.levels
    core = objective.dim - leading
    row = 20 + dense + dense**2 / 16 + sparse * (sparse + dense)
    compiled = n * row + leading * core**2 / 8 + core**3 / 3
    if method == "laplace" and not objective.hyperparameters:
        return compiled < _PYTHON
    condenses = not objective.levels and is_worth_condensing(objective)
    if condenses or (method == "laplace" and is_joint_mode_enough(objective, tol)):
        return compiled < _BEFORE_SHORT_CUT
    # Sweeps spend most of their time on quadrature, which passes share among threads.
    if method != "laplace":
        return compiled < (_LEARNING_SWEEPS if objective.hyperparameters else _PYTHON_IN_A_TRIAL)
    by_passes = n * (_ROW_BY_PASSES + dense**2 / 8) if sparse else 0
    return compiled < _PYTHON_IN_A_TRIAL + by_passes


def fit_compiled(objective: Regression, method: str, settings: Settings) -> Fit | None:
    """The fit, or None where passes over the rows are to make it.

    That includes every problem on which the kernels fail. Passes then either succeed, with their
    further safeguards, or name the cause.
    """
    structure = Structure.of(objective) if _is_served(objective, settings) else None
    if objective.likelihood.family.quadratic:
        method = "laplace"
    if structure is None or not _is_faster(objective, structure, method, settings.tol):
        return None
    columns = objective.dim if structure.is_dense else len(structure.core)
    if objective.dim * columns > _WAKES_BLAS:
        limit_blas()
    try:
        if not objective.hyperparameters:
            return fit_plain(objective, structure, method, settings)
        evidence = CompiledEvidence(objective, structure, method, settings)
        peak, top = evidence.peak_in_one_call() if evidence.is_small else find_peak(evidence)
        fit = fit_around(evidence, peak, top)
    except FitError:
        return None
    return fit if peak.converged or settings.max_iter else None
