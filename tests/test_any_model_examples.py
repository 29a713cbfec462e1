import runpy
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

matplotlib.use("Agg")


@pytest.mark.parametrize("name", ["bishop", "dose_response", "network_band"])
def test_an_example_draws_its_picture(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
    pyplot.close("all")
    assert pyplot.imread(f"{name}.png").std() > 0
