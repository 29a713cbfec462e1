"""Records for a Gaussian's coordinates and covariance, with the rows and priors that those hold."""

from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import DenseBlock, MixedBlock, SparseBlock, read_block
from fastapprox.design.curvature import Curvature
from fastapprox.design.local import LocalRows
from fastapprox.design.pattern import pattern_from
from fastapprox.design.touched import Touched
from fastapprox.gaussian.blend import Blend
from fastapprox.gaussian.block_diagonal import BlockDiagonal, Blocks, Repeated
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.coupled import Coupled
from fastapprox.gaussian.deferred import Deferred
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.eliminated import Eliminated
from fastapprox.gaussian.exchangeable import Exchangeable
from fastapprox.gaussian.factored import Factored, entries_of, square_matrix
from fastapprox.gaussian.form import Precision
from fastapprox.gaussian.implicit import Estimates, Implicit, Operator
from fastapprox.gaussian.kronecker import Axes, Kronecker
from fastapprox.gaussian.low_rank import LowRank
from fastapprox.gaussian.recentred import Recentred
from fastapprox.gaussian.scores import Scores
from fastapprox.gaussian.sparse import Sparse
from fastapprox.gaussian.subspace import Basis, Subspace
from fastapprox.gaussian.widened import Widened, beside_prior
from fastapprox.kernels.engine import factor
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.saving.fields import (
    FLAG,
    INTEGER,
    MATRIX,
    REAL,
    VECTOR,
    Added,
    Many,
    Maybe,
    Numbers,
    OneOf,
    Record,
)

_SCORED = OneOf("scores", "kronecker", "deferred")
# A deferred form is implicit too, and an eliminated one is sparse, so those must be tried first.
FORM = OneOf(
    *_SCORED.tags,
    "widened",
    "diagonal",
    "full",
    "subspace",
    "implicit",
    "low_rank",
    "eliminated",
    "sparse_precision",
)
CENTRING = OneOf("centring")
_PRIORS = "exchangeable", "coupled", "recentred", "repeated", "factored", "block_diagonal", "blend"
_PRECISION = OneOf(*FORM.tags, *_PRIORS)
_INDICES = Numbers((1,), np.int64)
BLOCKS = Added(Many(OneOf("block")), ())
_ROWS = OneOf("rows")


def centring_fits(centring: Centring, dim: int) -> bool:
    """Whether ``dim`` coefficients divide into this centring's blocks."""
    return centring.centre is None or dim % (len(centring.centre) + centring.intercept_count) == 0


def blocks_fit(blocks: Blocks, dim: int) -> bool:
    """Whether they cover distinct coefficients, out of ``dim``."""
    positions = np.concatenate([[-1], *(at for at, _ in blocks), [dim]])
    distinct = np.unique(positions)
    return len(distinct) == len(positions) and distinct[0] == -1 and distinct[-1] == dim


def _factored(rows: Array, columns: Array, values: Array, sd: Array, log_det: float) -> Factored:
    indices = np.stack([rows, columns])
    if ((indices < 0) | (indices >= len(sd))).any():
        raise ValueError("its prior has entries outside its matrix")
    return Factored(square_matrix(len(sd), rows, columns, values), sd, log_det / 2)


def _factored_parts(prior: Factored) -> dict[str, Any]:
    return dict(zip(("rows", "columns", "values"), entries_of(prior.whitener), strict=True))


def _sparse(starts: Array, columns: Array, values: Array, width: int) -> Any:
    from scipy.sparse import csr_array

    return read_block(csr_array((values, columns, starts), shape=(len(starts) - 1, width)))


def _sparse_parts(block: SparseBlock) -> dict[str, Any]:
    matrix = block.matrix()
    return {"starts": matrix.indptr, "columns": matrix.indices, "values": matrix.data}


def _rows_parts(rows: LocalRows) -> dict[str, Any]:
    return {"matrix": rows.block.merged() if isinstance(rows.block, MixedBlock) else rows.block}


def _sparse_form(values: Array, thin: Array, apart: Array, shift: Any, **pattern: Any) -> Sparse:
    values = np.ascontiguousarray(values)
    thin = np.ascontiguousarray(thin)
    return Sparse(pattern_from(**pattern), values, thin, apart, shift)


def _sparse_form_is_sound(form: Sparse) -> bool:
    pattern = form.pattern
    shift = form.shift
    return (
        len(pattern.order) + len(form.apart) == pattern.dim
        and pattern.is_sound()
        and (len(form.values), len(form.thin)) == (pattern.length, len(pattern.order))
        and centring_fits(Centring(shift), form.dim)
        and bool((pattern.places[Centring(shift).intercepts(form.dim)] >= pattern.size).all())
    )


def _eliminated(panel: Array, core: Array, order: Array, shift: Array | None) -> Eliminated:
    return Eliminated(factor.Blocks(panel.copy(), core.copy()), order.copy(), shift)


def _eliminated_is_sound(form: Eliminated) -> bool:
    panel, core = form.blocks
    height, effects, levels = panel.shape
    leading = effects * levels
    return (
        core.shape == (height - effects, height - effects)
        and leading > 0
        and np.array_equal(np.sort(form.order), np.arange(leading + len(core)))
        and (form.shift is None or (len(form.shift) == form.dim - 1 and 0 in form.order[leading:]))
    )


def _subspace(rows: LocalRows, sd: Array, kept: Array, inverse: Array, inner: Dense) -> Subspace:
    return Subspace(Basis(rows, sd, kept, inverse), inner)


def _subspace_is_sound(form: Subspace) -> bool:
    basis = form.basis
    rows = form.basis.rows
    return (
        (len(basis.sd), *basis.inverse.shape) == (rows.p, rows.n, rows.n)
        and bool(np.all((basis.kept >= 0) & (basis.kept < rows.p)))
        and form.inner.dim % basis.size == 0
    )


def _operator(prior: Precision, rows: LocalRows, tau: Array) -> Operator:
    return Operator(prior, Curvature(rows, frozen(np.ascontiguousarray(tau))))


def _operator_parts(form: Implicit) -> dict[str, Any]:
    curvature = form.operator.curvature
    return {"prior": form.operator.prior, "rows": curvature.rows, "tau": curvature.tau}


def _operator_is_sound(form: Implicit, *dims: int) -> bool:
    curvature = form.operator.curvature
    rows = curvature.rows
    return {form.dim, *dims} == {rows.p * curvature.predictors} and len(curvature.tau) == rows.n


def _implicit(prior: Precision, rows: LocalRows, tau: Array, **estimates: Any) -> Implicit:
    return Implicit(_operator(prior, rows, tau), Estimates(**estimates))


def _implicit_is_sound(form: Implicit) -> bool:
    found = form.estimates
    return _operator_is_sound(form, len(found.factor), len(found.variances), len(found.sd_se))


def _kronecker_is_sound(form: Kronecker) -> bool:
    p = form.scores.score_variances.shape[1]
    return (len(form.axes.units), *form.axes.rotation.shape) == (p, p, p)


def _are_some_of(positions: Array, count: int) -> bool:
    edges = np.concatenate([[-1], positions, [count]])
    return len(positions) > 0 and bool((np.diff(edges) > 0).all())


def _widened_is_sound(form: Widened) -> bool:
    return _are_some_of(form.kept, len(form.sd)) and form.inner.dim % len(form.kept) == 0


def _touched_is_sound(touched: Touched) -> bool:
    is_among = 0 <= touched.spare < len(touched.columns)
    return is_among and _are_some_of(touched.columns, touched.width)


RECORDS = {
    "centring": Record(
        Centring,
        {
            "centre": Maybe(VECTOR),
            "far": Maybe(Numbers((1,), np.bool_)),
            "intercept_count": Added(INTEGER, 1),
        },
        sound=lambda centring: (
            centring.intercept_count > 0
            and (centring.far is None or len(centring.far) == len(centring.centre))
        ),
    ),
    "diagonal": Record(Diagonal, {"sd": VECTOR}),
    "full": Record(
        Dense,
        {"root": MATRIX, "lower": FLAG},
        sound=lambda form: form.root.shape == (form.dim, form.dim),
    ),
    "subspace": Record(
        Subspace,
        {
            "rows": _ROWS,
            "sd": VECTOR,
            "kept": Numbers((1,), np.int64),
            "inverse": MATRIX,
            "inner": OneOf("full"),
        },
        _subspace,
        lambda form: vars(form.basis),
        _subspace_is_sound,
    ),
    "implicit": Record(
        Implicit,
        {
            "prior": _PRECISION,
            "rows": _ROWS,
            "tau": Numbers((1, 2)),
            "factor": MATRIX,
            "variances": VECTOR,
            "sd_se": VECTOR,
            "log_det": REAL,
            "log_det_se": REAL,
            "solved": FLAG,
            "controlled": Added(FLAG, False),
        },
        _implicit,
        lambda form: {**_operator_parts(form), **vars(form.estimates)},
        _implicit_is_sound,
    ),
    "scores": Record(Scores, {"score_variances": MATRIX}, sound=lambda form: form.predictors > 0),
    "kronecker": Record(
        Kronecker,
        {"units": VECTOR, "rotation": MATRIX, "scores": OneOf("scores")},
        lambda units, rotation, scores: Kronecker(Axes(units, rotation), scores),
        lambda form: vars(form.axes),
        _kronecker_is_sound,
    ),
    "deferred": Record(
        Deferred,
        {"prior": _PRECISION, "rows": _ROWS, "tau": Numbers((1, 2)), "field": _SCORED},
        lambda field, **operator: Deferred(_operator(**operator), field),
        _operator_parts,
        lambda form: (
            _operator_is_sound(form, form.field.dim)
            and form.predictors == form.operator.curvature.predictors
        ),
    ),
    "widened": Record(
        Widened,
        {"inner": FORM, "kept": _INDICES, "sd": VECTOR},
        beside_prior,
        sound=_widened_is_sound,
    ),
    "touched": Record(
        Touched, {"columns": _INDICES, "spare": INTEGER, "width": INTEGER}, sound=_touched_is_sound
    ),
    "sparse_precision": Record(
        Sparse,
        {
            "dim": INTEGER,
            "order": Numbers((1,), np.int64),
            "eliminated": INTEGER,
            "starts": Numbers((1,), np.int64),
            "rows": Numbers((1,), np.uint32),
            "values": VECTOR,
            "thin": MATRIX,
            "apart": VECTOR,
            "shift": Maybe(VECTOR),
        },
        _sparse_form,
        lambda form: {**vars(form.pattern), "apart": form.apart},
        _sparse_form_is_sound,
    ),
    "eliminated": Record(
        Eliminated,
        {"panel": Numbers((3,)), "core": MATRIX, "order": _INDICES, "shift": Maybe(VECTOR)},
        _eliminated,
        lambda form: form.blocks._asdict(),
        _eliminated_is_sound,
    ),
    "low_rank": Record(
        LowRank,
        {"base": OneOf(*FORM.tags, "factored"), "directions": MATRIX, "change": VECTOR},
        sound=lambda form: form.directions.shape == (form.dim, len(form.change)),
    ),
    "repeated": Record(
        Repeated,
        {"root": MATRIX, "levels": INTEGER},
        sound=lambda prior: prior.levels > 0 and prior.root.shape == prior.root.T.shape,
    ),
    "factored": Record(
        Factored,
        {"rows": _INDICES, "columns": _INDICES, "values": VECTOR, "sd": VECTOR, "log_det": REAL},
        _factored,
        _factored_parts,
    ),
    "block": Record(
        tuple,
        {
            "positions": _INDICES,
            "precision": OneOf("factored", "low_rank", "repeated", "sparse_precision"),
        },
        lambda positions, precision: (positions, precision),
        lambda block: {"positions": block[0], "precision": block[1]},
        lambda block: len(block[0]) == block[1].dim > 0,
    ),
    "coupled": Record(
        Coupled,
        {"one": _PRECISION, "predictors": INTEGER},
        sound=lambda prior: prior.predictors > 0,
    ),
    "block_diagonal": Record(
        BlockDiagonal,
        {"positions": Many(Numbers((1,), np.int64)), "parts": Many(_PRECISION)},
        sound=lambda prior: (
            [part.dim for part in prior.parts] == list(map(len, prior.positions))
            and np.array_equal(np.sort(np.concatenate(prior.positions)), np.arange(prior.dim))
        ),
    ),
    "blend": Record(
        Blend,
        {"own": _PRECISION, "other": _PRECISION, "keep": REAL},
        sound=lambda prior: prior.own.dim == prior.other.dim and 0 <= prior.keep <= 1,
    ),
    "exchangeable": Record(
        Exchangeable,
        {"sd": VECTOR, "predictors": INTEGER},
        sound=lambda prior: prior.predictors > 0,
    ),
    "recentred": Record(
        Recentred,
        {"form": _PRECISION, "centring": CENTRING},
        lambda form, centring: Recentred(form, centring),
        lambda prior: {"centring": prior.centring},
        lambda prior: centring_fits(prior.centring, prior.dim),
    ),
    "rows": Record(
        LocalRows,
        {"matrix": OneOf("dense", "sparse"), "intercept": FLAG, "shift": Maybe(VECTOR)},
        lambda matrix, intercept, shift: LocalRows(matrix, intercept, shift),
        _rows_parts,
        lambda rows: rows.shift is None or len(rows.shift) == rows.d,
    ),
    "dense": Record(
        DenseBlock,
        {"values": Numbers((2,), None), "centre": VECTOR},
        lambda values, centre: DenseBlock(values, frozen(centre)),
        lambda block: {"values": block.X},
        lambda block: len(block.centre) == block.shape[1],
    ),
    "sparse": Record(
        SparseBlock,
        {
            "starts": Numbers((1,), np.int64),
            "columns": Numbers((1,), np.int32),
            "values": VECTOR,
            "width": INTEGER,
        },
        _sparse,
        _sparse_parts,
    ),
}
