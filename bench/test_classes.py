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
    "destinations": ("Flights' destinations", classification.destinations, 30_000, 3_000),
    "reviews": ("Food reviews, TF-IDF", classification.food_reviews, 4_000, 2_000),
    "hashed": ("Flights, hashed", classification.hashed_flights, 100_000, 10_000),
}
# One split of the digits holds out only 450 rows, and a few of them decide its loss.
DIGITS_SPLITS = 10
SCORED_ROWS = 4_000  # with a thousand classes


def our_fit(split):
    return fa.fit((fa.Softmax if split.y.max() > 1 else fa.Logistic)(split.X, split.y))


def our_losses(split, post):
    """Averaged, and at the mean."""
    assert post.converged
    return [split.log_loss(post.predict(split.new_X, average=each)) for each in (True, False)]


def their_fit(split, C, max_iter=1000):
    with warnings.catch_warnings(action="ignore"):  # the widest priors may not converge
        return LogisticRegression(C=C, max_iter=max_iter).fit(split.X, split.y)


def their_loss(split, C):
    if sparse.issparse(split.X):  # empty columns change only the time
        used = np.unique(split.X.indices)
        split = split._replace(X=split.X[:, used], new_X=split.new_X[:, used])
    return split.log_loss(their_fit(split, C).predict_proba(split.new_X))


def their_losses(splits):
    """The mean held-out loss for each C, from the default's downhill in steps of √10, then ∜10."""
    losses = {}

    def loss(power):
        if (C := 10.0**power) not in losses:
            losses[C] = np.mean([their_loss(split, C) for split in splits])
        return losses[C]

    best = 0.0
    with threadpool_limits(1):  # which spares small fits the threads' spinning
        for step in (0.5, -0.5, 0.25, -0.25):
            while abs(best) < 6 and loss(best) > loss(best + step):
                best += step
    return losses


def their_timing(split, C):
    """On all threads or on one, whichever is faster. A long fit needs no warm-up."""
    fit = partial(without_spinning(partial(their_fit, split)), C)

    def measure():
        first = harness.time_once(fit)
        return first if first.seconds > 5 else harness.measure(fit, first.seconds)

    together = measure()
    with threadpool_limits(1):
        return min(together, measure(), key=lambda timing: timing.seconds)


def their_long_timing(split, C):
    """One fit, on the number of threads that is the faster for two iterations."""
    fit = without_spinning(lambda max_iter: their_fit(split, C, max_iter))

    def timing(threads, max_iter):
        with threadpool_limits(threads):
            return harness.time_once(partial(fit, max_iter))

    return timing(min((None, 1), key=lambda threads: timing(threads, 2).seconds), 1000)


def add_row(trial, name, ours, losses, peer, peer_losses=None):
    averaged, at_mean = losses
    ratio = peer and peer.seconds / ours.seconds
    cells = {
        "Data": name,
        "`fit`": report.duration(ours.seconds),
        "scikit-learn, tuned": report.duration(peer.seconds) if peer else "",
        "Times faster": report.number(ratio),
        "Target": report.verdict(ratio, at_least=1),
        "Loss of `predict`": f"{averaged:.3f}",
        "With `average=False`": f"{at_mean:.3f}",
        "scikit-learn's, tuned": f"{min(peer_losses.values()):.3f}" if peer_losses else "",
        "Its default's": f"{peer_losses[1.0]:.3f}" if peer_losses else "",
    }
    trial.row("classes", cells, ratio=ratio, seconds=ours.seconds, loss=averaged)


def add_uses(trial, name, split, post):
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


def compare(trial, name, splits):
    """The times are the first split's, and the losses are means over all."""
    first, *others = splits
    ours = trial.time(lambda: our_fit(first))
    losses = [our_losses(first, ours.result), *(our_losses(each, our_fit(each)) for each in others)]
    peer = peer_losses = None
    if trial.peers:
        peer_losses = their_losses(splits)
        peer = their_timing(first, min(peer_losses, key=peer_losses.get))
    add_row(trial, f"{name}, {first.shape}", ours, np.mean(losses, 0), peer, peer_losses)
    add_uses(trial, name, first, ours.result)


def test_digits(trial):
    seeds = range(trial.size(DIGITS_SPLITS))
    compare(trial, "Digits", [classification.digits(seed) for seed in seeds])


def test_random_features(trial):
    count = trial.size(1_000, 200)
    seeds = range(trial.size(DIGITS_SPLITS))
    splits = [classification.random_features(count, seed) for seed in seeds]
    compare(trial, "Random features of digits", splits)


@pytest.mark.parametrize("case", CASES)
def test_default_fit(trial, case):
    name, make, full, quick = CASES[case]
    compare(trial, name, [make(trial.size(full, quick))])


def prepare(*shape):
    split = classification.embeddings(*shape)
    our_fit(classification.embeddings(3_000, 128, 10))  # which loads the kernels for float32
    return partial(our_fit, split)


@pytest.mark.linux
def test_a_thousand_classes(trial):
    """A search for scikit-learn's penalty would take an hour, so it is handed the one we learn.

    Its best is weaker, and slower to fit, so only its time is shown.
    """
    shape = trial.size((50_000, 768, 1_000), (3_000, 128, 100))
    with harness.new_process(prepare, *shape) as work:
        ours = trial.time(work, once=True)
    post, before, peak = ours.result

    split = classification.embeddings(*shape)
    split = split._replace(new_X=split.new_X[:SCORED_ROWS], new_y=split.new_y[:SCORED_ROWS])
    peer = their_long_timing(split, np.mean(post.prior.sd**2) / 2) if trial.peers else None
    name = "Simulated embeddings, float32"
    add_row(trial, f"{name}, {split.shape}", ours, our_losses(split, post), peer)
    add_uses(trial, name, split, post)
    what = f"`fit` on {split.shape}: memory beyond `X`"
    trial.limit(what, (peak - before) / 1e9, unit=" GB", at_most=3)


def test_own_data(trial, path):
    trial.info["publish"] = False
    problem = problems.from_file(path)
    compare(trial, path.stem, [classification.Split.of(problem.X, problem.y)])
