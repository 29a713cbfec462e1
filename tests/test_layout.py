import math
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastapprox._layout import Layout, figure


def test_points_line_up_and_remarks_span_the_table():
    rows = [["a", "1.5"], ["A remark wider than the table"], ["longer", "-10.25"]]
    assert Layout(["", "x"], rows, ["Above"], ["Below"]).text().splitlines() == [
        "Above",
        "",
        "             x",
        "a         1.5",
        "A remark wider than the table",
        "longer  -10.25",
        "",
        "Below",
    ]


def test_html_holds_every_string_as_text():
    nasty = "<script>&'\""
    root = ElementTree.fromstring(
        Layout([nasty] * 2, [[nasty] * 2, [nasty]], [nasty], [nasty]).html()
    )
    assert [node.text for node in root.iter() if node.tag in ("p", "th", "td")] == [nasty] * 7


def test_text_spells_out_control_characters_and_keeps_both_ends_of_a_long_label():
    lines = (
        Layout(["", "x"], [["a\nb", "1"], ["start" + "-" * 200 + "end", "2"]]).text().split("\n")
    )
    assert lines[1].startswith("a\\nb")
    assert lines[2].startswith("start") and lines[2].endswith("end  2") and len(lines[2]) < 70


@settings(derandomize=True, deadline=None)
@given(st.floats(-1e6, 1e6), st.integers(-30, 30), st.floats(1, 9.9))
def test_a_figure_resolves_its_spread(ratio, power, digits):
    spread = digits * 10.0**power
    text = figure(ratio * spread, spread)
    assert abs(float(text) - ratio * spread) <= 0.051 * spread and len(text) < 20


@pytest.mark.parametrize(
    ("value", "spread", "text"),
    [(0.5, 0.1, "0.500"), (0.00123, 2e-4, "0.00123"), (1e4, 300, "10000"), (math.inf, 1, "inf")],
)
def test_figures(value, spread, text):
    assert figure(value, spread) == text
