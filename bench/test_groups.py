"""Group effects: the maximum-likelihood fit against glmm and GPBoost, then `fit` and EP."""

from functools import partial

import numpy as np
import pytest

import fastapprox as fa
from bench import harness, mixed, report
from bench.peers import mixed_models

pytestmark = pytest.mark.filterwarnings("ignore:.*(is biased|too skewed)")

# Each: how to load it, its rows if they can vary, and how many times faster it should be.
CASES = {
    "simulated": (mixed.simulated, 1_000_000, 8),
    "crossed": (mixed.crossed, 40_000, 1),
    "InstEval": (mixed.inst_eval, 73_421, 10),
    "VerbAgg": (mixed.verb_agg, None, 1),
    "ohio": (mixed.ohio, None, 1),
    "Contraception": (mixed.contraception, None, 1),
    "sleepstudy": (mixed.sleepstudy, None, 1),
    "cbpp": (mixed.cbpp, None, 1),
}


def load(trial, name):
    make, rows, _ = CASES[name]
    return make(trial.size(rows)) if rows else make()


def fixed_effects(case, method, prior=None, **settings):
    """From the frame to their means and sds."""
    post = method(case.model(prior=prior), **settings)
    count = len(case.fixed) + 1
    return post.mean[:count], post.sd[:count]


def posterior(case):
    """With no arguments, and its sds read."""
    post = fa.fit(case.model())
    assert np.isfinite(post.sd).all()
    return post


def maximum_likelihood(case, **settings):
    return fixed_effects(case, fa.laplace, fa.Flat(), **settings)


@pytest.mark.parametrize("name", CASES)
def test_maximum_likelihood(trial, name):
    case = load(trial, name)
    ours = trial.time(partial(maximum_likelihood, case))
    mean, sd = maximum_likelihood(case, tol=1e-4)

    def error(estimates):
        return float(np.abs((estimates - mean) / sd).max())

    ours.error = error(ours.result[0])
    assert ours.error < harness.ACCURACY
    peer = None
    if trial.peers:
        # There GPBoost's iterative method comes no nearer at any tolerance.
        accuracy = 0.1 if name == "crossed" else harness.ACCURACY
        peer = harness.fastest(mixed_models.solvers(case), error, accuracy=accuracy, patience=120)
    trial.versus(f"{name}, {case.shape}", ours, peer, CASES[name][2], table="groups")

    if CASES[name][1]:
        fixed_effects(CASES[name][0](20_000), fa.fit)  # loads the kernels
    default = harness.measure(partial(posterior, case))
    cells = {
        "Work": name,
        "Method": f"`{default.result.method}`",
        "`fit`": report.duration(default.seconds),
        "The peer's point estimate": report.duration(peer.seconds) if peer else "",
        "Times faster": report.number(peer and peer.seconds / default.seconds),
    }
    trial.row("group-defaults", cells, seconds=default.seconds)


@pytest.mark.parametrize(("levels", "rows"), [(40, 1600), (400, 20_000), (2000, 60_000)])
def test_crossed_slopes(trial, levels, rows):
    case = mixed.crossed_slopes(trial.size(levels), trial.size(rows))
    posterior(mixed.crossed_slopes(100, 8000))  # loads the kernels
    ours = trial.time(partial(posterior, case), once=levels > 40)
    cells = {"Work": case.shape, "`fit`": report.duration(ours.seconds)}
    trial.row("crossed-slopes", cells, seconds=ours.seconds)


@pytest.mark.parametrize("name", [name for name in CASES if name != "crossed"])
def test_integration_costs_little(trial, name):
    case = load(trial, name)
    large = CASES[name][1] is not None
    if large:
        fixed_effects(CASES[name][0](20_000), fa.ep)  # loads the kernels
    calls = partial(fixed_effects, case, fa.ep), partial(maximum_likelihood, case)
    trial.time(calls[0], once=large)
    ours, laplace = harness.in_turns(*calls, turns=3 if large else 5)
    what = f"{name}: `ep` with integration, over maximum likelihood"
    trial.ratio(what, ours, laplace, at_most=10, table="group-limits")


def test_time_is_linear_in_rows_and_levels(trial):
    small = mixed.simulated(trial.size(500_000))
    large = mixed.simulated(trial.size(2_000_000))
    calls = partial(maximum_likelihood, large), partial(maximum_likelihood, small)
    trial.time(calls[0], once=True)
    ours, base = harness.in_turns(*calls)
    what = "Four times the rows and levels, over the time before"
    trial.ratio(what, ours, base, at_most=5, table="group-limits")
