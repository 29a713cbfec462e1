import pytest

from fastapprox.gaussian import deferred
from fastapprox.glm.mean_field import costs, route


@pytest.fixture
def impatient(monkeypatch, as_features):
    """Every exact fit counts as slow, so that small data take the route of large ones."""
    monkeypatch.setattr(costs, "is_small", lambda *_: False)
    monkeypatch.setattr(costs, "is_slow", lambda *_: True)
    monkeypatch.setattr(costs, "has_quick_factor", lambda *_: False)
    monkeypatch.setattr(costs, "_MOST_FILLED", 0)
    monkeypatch.setattr(route, "_exact_solver", lambda *_: None)
    monkeypatch.setattr(deferred, "_MOST_FACTORED", 0)
    monkeypatch.setattr(deferred, "_MOST_BLOCKED", 30)
