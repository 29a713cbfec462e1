import pytest

from fastapprox.glm import engine


@pytest.fixture
def by_passes(monkeypatch):
    """Keep small fits off the compiled route, so that they get the form that a large one would."""
    monkeypatch.setattr(engine, "fit_compiled", lambda *_: None)
