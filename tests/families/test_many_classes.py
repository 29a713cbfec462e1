"""`Softmax` refuses an id as ``y`` before it allocates anything large."""

import tracemalloc

import numpy as np
import pytest

import fastapprox as fa


@pytest.mark.parametrize(
    ("classes", "message"),
    [(100_000, "100,000 labels in 100,000 rows"), (9_000, "100,000 x 9,000 array of 7.2 GB")],
)
def test_an_id_is_refused_with_its_size(classes, message):
    X, y = np.linspace(0, 1, 100_000), np.arange(100_000) % classes
    fa.Softmax(X[:9], y[:9] % 3)  # so that no compiling is traced
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            fa.Softmax(X, y)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
