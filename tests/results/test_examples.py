import runpy
from pathlib import Path

import matplotlib
from matplotlib import pyplot

matplotlib.use("Agg")
EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_adjusted_risk_difference_is_the_true_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(str(EXAMPLES / "risk_difference.py"))
    pyplot.close("all")
    ((low, high),) = found["difference"].interval()
    assert low < found["truth"] < high < 0 < found["crude"]
    assert pyplot.imread("risk_difference.png").std() > 0


def test_thompson_sampling_gains_most_of_what_there_is_to_gain():
    found = runpy.run_path(str(EXAMPLES / "thompson.py"))
    assert found["thompson"] - found["blind"] > 0.7 * (found["best"] - found["blind"])
    assert "ad[12]" in found["post"].names
