"""Building the model, `laplace` and reading `sd`, against the fastest peer and its sds."""

from functools import partial

import numpy as np
import pytest

import fastapprox as fa
from bench import harness, problems, reference
from bench.peers import (
    glum_solvers,
    numpy_steps,
    scipy_solvers,
    sklearn_solvers,
    statsmodels_solvers,
)


def case(name, note, make, full, quick, target=None):
    """`full` and `quick` are shapes. Without a quick shape, --quick leaves the case out."""
    marks = () if quick else pytest.mark.full
    return pytest.param(note, make, full, quick, target, id=name, marks=marks)


poisson = partial(problems.dense, family="Poisson")
softmax = partial(problems.dense, family="Softmax")
CASES = [
    case("tiny", "", problems.dense, (1_000, 10), (1_000, 10), 4),
    case("narrow", "", problems.dense, (2_000_000, 16), None, 12),
    case("tall", "", problems.dense, (1_000_000, 100), (50_000, 100), 10),
    case("broad", "", problems.dense, (50_000, 1_000), None, 3),
    case("wide", "", problems.dense, (500, 50_000), (100, 12_000), 3),
    case("flights_150", "flights (sparse)", problems.flights, (327_346, 150), (30_000, 150), 10),
    case("flights_all", "flights (sparse)", problems.flights, (327_346, 4_186), None, 20),
    case("medium", "", problems.dense, (20_000, 30), None),
    case("unscaled", "unscaled columns", problems.unscaled, (300_000, 40), None),
    case("rare", "rare events", problems.rare, (500_000, 25), None),
    case("poisson", "Poisson", poisson, (500_000, 50), None, 5),
    case("softmax", "Softmax of 4 classes", softmax, (200_000, 30), None, 5),
]


def compare(trial, problem, note, target=None):
    def fit():
        post = fa.laplace(problem.model())
        return post.mean, post.sd

    ours = trial.time(fit)
    mean, sd = ours.result
    exact = reference.laplace(problem, start=mean)
    ours.error, trial.info["sd_error"] = exact.error(mean), exact.sd_error(sd)
    assert max(ours.error, trial.info["sd_error"]) <= harness.ACCURACY

    peer = None
    if trial.peers:
        third = scipy_solvers if problem.family == "Logistic" else statsmodels_solvers
        solvers = [
            s for peer in (sklearn_solvers, glum_solvers, third) for s in peer.solvers(problem)
        ]
        peer = harness.fastest(solvers, exact.error, then=partial(numpy_steps.sds, problem))
    trial.versus(", ".join(filter(None, ["Laplace", note, problem.shape])), ours, peer, target)


@pytest.mark.parametrize(("note", "make", "full", "quick", "target"), CASES)
def test_laplace(trial, note, make, full, quick, target):
    compare(trial, make(*trial.size(full, quick)), note, target)


def test_own_data(trial, path):
    trial.info["publish"] = False
    problem = problems.from_file(path)
    if problem.family == "Softmax":
        pytest.skip("test_classes.py compares fits of over two classes")
    compare(trial, problem, path.stem)


@pytest.mark.parametrize(
    "shape", [(2_000_000, 16), (1_000_000, 100), (50_000, 1_000)], ids=["narrow", "tall", "broad"]
)
def test_floor(trial, shape):
    """No fit can do much less than one Gram matrix and a few trips through the rows."""
    problem = problems.dense(trial.size(shape[0]), shape[1])
    X, w = problem.X, np.ones(shape[1])
    ours = trial.time(lambda: fa.laplace(problem.model()).sd)
    floor = harness.measure(lambda: (X.T @ X, [X @ w for _ in range(5)]))
    what = f"Laplace on {problem.shape}, over one `X.T @ X` and five `X @ w`"
    trial.ratio(what, ours, floor, at_most=1.5)
