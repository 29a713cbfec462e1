"""Simulated labels count at their own size."""

import numpy as np
import pytest

import fastapprox as fa


def test_long_labels_are_refused_before_they_are_allocated():
    labels = ["a" * 2000, "b" * 2000]
    post = fa.laplace(fa.Logistic([0.0, 1, 2, 3], labels * 2))
    with pytest.raises(ValueError, match=r"1,000 x 10,000 array of 80\.0 GB"):
        post.simulate(np.zeros(10_000))
    assert set(post.simulate([0.0], 100, seed=0).ravel()) == set(labels)
