"""`fit` with no arguments, against one scikit-learn fit that is handed its best penalty.

That penalty is the best on the very rows that are scored, which flatters scikit-learn.
"""

import warnings
from functools import partial

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import fastapprox as fa
from bench import classification, harness, problems, report
from bench.peers.scipy_solvers import without_spinning

CASES = {
    "digits": ("Digits", classification.digits, (), ()),
    "features": ("Random features of digits", classification.random_features, (1_000,), (200,)),
    "destinations": ("Flights' destinations", classification.destinations, (30_000,), (3_000,)),
    "reviews": ("Food reviews, TF-IDF", classification.food_reviews, (4_000,), (2_000,)),
    "hashed": ("Flights, hashed", classification.hashed_flights, (100_000,), (10_000,)),
}


def our_fit(split):
    return fa.fit((fa.Softmax if split.y.max() > 1 else fa.Logistic)(split.X, split.y))


def their_fit(split, C):
    with warnings.catch_warnings(action="ignore"):  # the widest priors may not converge
        return LogisticRegression(C=C, max_iter=1000).fit(split.X, split.y)


def their_losses(split):
    """The held-out loss for each C, from the default's downhill in steps of √10 and then ∜10."""
    if sparse.issparse(split.X):  # empty columns change only the time
        used = np.unique(split.X.indices)
        split = split._replace(X=split.X[:, used], new_X=split.new_X[:, used])
    losses = {}

    def loss(power):
        if (C := 10.0**power) not in losses:
            losses[C] = split.log_loss(their_fit(split, C).predict_proba(split.new_X))
        return losses[C]

    best = 0.0
    for step in (0.5, -0.5, 0.25, -0.25):
        while abs(best) < 6 and loss(best) > loss(best + step):
            best += step
    return losses


def their_timing(split, C, measure=harness.measure):
    """On all threads or on one, whichever is faster."""
    fit = partial(without_spinning(partial(their_fit, split)), C)
    together = measure(fit)
    with threadpool_limits(1):
        return min(together, measure(fit), key=lambda timing: timing.seconds)


def add_row(trial, name, split, ours, peer, default=None):
    post = ours.result
    assert post.converged
    averaged, at_mean = (
        split.log_loss(post.predict(split.new_X, average=average)) for average in (True, False)
    )
    tuned = peer and split.log_loss(peer.result.predict_proba(split.new_X))
    ratio = peer and peer.seconds / ours.seconds
    cells = {
        "Data": f"{name}, {split.shape}",
        "`fit`": report.duration(ours.seconds),
        "scikit-learn, tuned": report.duration(peer.seconds) if peer else "",
        "Times faster": report.number(ratio),
        "Target": report.verdict(ratio, at_least=1),
        "Loss of `predict`": f"{averaged:.3f}",
        "With `average=False`": f"{at_mean:.3f}",
        "scikit-learn's, tuned": f"{tuned:.3f}" if default else "",
        "Its default's": f"{default:.3f}" if default else "",
    }
    trial.row("classes", cells, ratio=ratio, seconds=ours.seconds, loss=averaged)


def add_uses(trial, name, split, ours):
    post = ours.result
    row = split.new_X[:1]
    cells = {
        "Data": name,
        "Form": post.covariance,
        "Every `sd`": report.duration(harness.time_once(lambda: post.sd).seconds),
        "`predict`, a row of many": report.duration(
            harness.time_once(lambda: post.predict(split.new_X)).seconds / len(split.new_y)
        ),
        "One row": report.duration(harness.measure(lambda: post.predict(row)).seconds),
    }
    trial.row("classes_uses", cells)


def compare(trial, name, split):
    ours = trial.time(lambda: our_fit(split))
    peer = default = None
    if trial.peers:
        losses = their_losses(split)
        peer = their_timing(split, min(losses, key=losses.get))
        default = losses[1.0]
    add_row(trial, name, split, ours, peer, default)
    add_uses(trial, name, split, ours)


@pytest.mark.parametrize("case", CASES)
def test_default_fit(trial, case):
    name, make, full, quick = CASES[case]
    compare(trial, name, make(*(quick if trial.quick else full)))


def prepare(*shape):
    split = classification.embeddings(*shape)
    our_fit(classification.digits())
    return lambda: our_fit(split).converged


@pytest.mark.linux
def test_a_thousand_classes(trial):
    """A search for scikit-learn's penalty would take an hour, so it is handed the one we learn.

    Its best is weaker, and slower to fit, so only its time is shown.
    """
    shape = trial.size((50_000, 768, 1_000), (3_000, 128, 100))
    split = classification.embeddings(*shape)
    our_fit(classification.digits())  # which compiles the kernels
    ours = trial.time(lambda: our_fit(split), once=True)
    peer = None
    if trial.peers:
        peer = their_timing(split, np.mean(ours.result.prior.sd**2) / 2, harness.time_once)
    name = "Simulated embeddings, float32"
    add_row(trial, name, split, ours, peer)
    add_uses(trial, name, split, ours)
    with harness.new_process(prepare, *shape) as work:
        _, before, peak = work()
    what = f"`fit` on {split.shape}: memory beyond `X`"
    trial.limit(what, (peak - before) / 1e9, unit=" GB", at_most=3)


def test_own_data(trial, path):
    trial.info["publish"] = False
    problem = problems.from_file(path)
    compare(trial, path.stem, classification.Split.of(problem.X, problem.y))
