import pytest

from fastapprox.glm import engine
from fastapprox.glm.building.default_prior import learned
from fastapprox.glm.updating import chain, correction


@pytest.fixture
def by_passes(monkeypatch):
    """Keep small fits off the compiled route, so that they get the form that a large one would."""
    monkeypatch.setattr(engine, "fit_compiled", lambda *_: None)


@pytest.fixture
def as_many_rows(monkeypatch):
    """Keep no rows merely because they are few, so that small chains update as large ones do."""
    for limit in ("_FEW_VALUES", "_QUICK_VALUES", "_MOST_BATCHES"):
        monkeypatch.setattr(chain, limit, 0)


@pytest.fixture
def as_features():
    """Learn the default prior's scale as soon for tens of columns as for many hundreds."""
    with pytest.MonkeyPatch.context() as patch:  # which outlasts a test's own undo
        patch.setattr(learned, "_FEATURES", (1, 2))
        yield


@pytest.fixture
def uncorrected(monkeypatch):
    """Take a posterior's Gaussian as it stands, so that an update is Bayes' rule under it."""
    monkeypatch.setattr(correction, "_NEGLIGIBLE", float("inf"))
