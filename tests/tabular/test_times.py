"""Expressions on times mean the same in any unit and zone, or raise."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import fastapprox as fa
from tests.tabular.test_levels import HOURS, LIBRARIES, design, frame_of, learn

NAIVE = HOURS.dt.tz_localize(None)
DELAYS = pd.Series(pd.to_timedelta([5, 20, 60], "min"))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("term", "first", "later"),
    [
        ("I(k.dt.hour)", HOURS, HOURS.dt.tz_convert("UTC")),
        ("I(k.dt.hour)", HOURS, HOURS.dt.tz_convert("Europe/Berlin")),
        ("I(pd.DatetimeIndex(k).asi8)", NAIVE.dt.as_unit("ns"), NAIVE.dt.as_unit("ms")),
        ("I(pd.to_datetime(k).dt.hour)", HOURS.astype(object), HOURS.dt.tz_convert("UTC")),
        ("I(k.dt.hour)", NAIVE, NAIVE.dt.tz_localize("UTC")),
        ("k.astype('int64')", NAIVE.dt.as_unit("ns"), NAIVE.dt.as_unit("ms")),
        ("k.astype('int64')", DELAYS.dt.as_unit("ns"), DELAYS.dt.as_unit("ms")),
    ],
)
def test_code_reads_times_by_the_first_clock(term, first, later, library):
    frames = frame_of(first), LIBRARIES[library](frame_of(later))
    for fitted, new in (frames, frames[::-1]):
        encoding = learn(term, fitted)
        assert_array_equal(design(encoding, new), design(encoding, fitted))


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (HOURS.dt.tz_convert("America/Lima"), "in America/Lima, but had them in Europe/Oslo"),
        (NAIVE, "without a zone"),
    ],
)
def test_an_ambiguous_clock_is_refused(later, message):
    with pytest.raises(ValueError, match=message):
        design(learn("I(k.dt.hour)", frame_of(HOURS)), frame_of(later))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("code", ["k > 15", "15 == k", "k.isin([5, 20])"])
def test_a_duration_is_not_compared_with_a_number(code, library):
    with pytest.raises(ValueError, match="has no unit"):
        learn(f"I({code})", LIBRARIES[library](frame_of(DELAYS)))


def test_a_time_is_compared_with_a_date_as_text(tmp_path):
    data = frame_of(NAIVE).assign(y=[1, 9, 30, 2, 11, 27])
    post = fa.laplace(fa.Poisson.from_formula("y ~ I(k >= '2021-03-28 01:00')", data))
    post.save(tmp_path / "post.npz")
    assert fa.load(tmp_path / "post.npz").design(data)[:3, 1].tolist() == [0, 1, 1]


@pytest.mark.parametrize("text", ["20210328", "03/28/2021", "2021"])
def test_other_text_is_not_taken_for_a_date(text):
    with pytest.raises(ValueError, match="not like '2020-01-31"):
        learn(f"I(k > '{text}')", frame_of(NAIVE))


def test_finer_durations_keep_their_digits():
    encoding = learn("I(k.dt.total_seconds())", frame_of(DELAYS.dt.as_unit("s")))
    assert design(encoding, frame_of(DELAYS.dt.as_unit("ms") / 8))[0, 0] == 37.5


@pytest.mark.parametrize("kind", ["date32[pyarrow]", "str"])
def test_other_types_are_left_to_the_code(kind):
    days = NAIVE.dt.floor("D") + pd.to_timedelta([0, 1, 2], "D")
    frames = frame_of(days), frame_of(days.astype(kind))
    for fitted, new in (frames, frames[::-1]):
        encoding = learn("I(pd.to_datetime(k).dt.day)", fitted)
        assert design(encoding, new)[:3, 0].tolist() == [28, 29, 30]


def test_categories_of_times_are_times():
    encoding = learn("I(k.dt.hour)", frame_of(HOURS))
    assert design(encoding, frame_of(HOURS.astype("category")))[:3, 0].tolist() == [0, 1, 3]


@pytest.mark.parametrize(
    ("code", "first", "later"),
    [
        ("astype('int64')", NAIVE, NAIVE.astype(str)),
        ("astype('int64')", NAIVE, NAIVE.dt.date),
        ("astype('int64')", NAIVE.astype(str), NAIVE.dt.date),
        ("dt.minute", HOURS[:2], HOURS[:2].dt.tz_convert("UTC").astype(str)),
    ],
)
def test_another_type_is_refused_where_its_unit_or_zone_would_count(code, first, later):
    frames = [frame_of(each.repeat(3)[::-1][:3]) for each in (first, later)]
    for fitted, new in (frames, frames[::-1]):
        encoding = learn(f"I(pd.to_datetime(k).{code})", fitted.reset_index(drop=True))
        with pytest.raises(ValueError, match="unit or zone may differ"):
            design(encoding, new)


def test_an_attribute_outside_a_call_gets_a_hint():
    with pytest.raises(ValueError, match=r"write it as I\(k.dt.hour\)"):
        learn("k.dt.hour", frame_of(HOURS))


@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
def test_gaps_in_booleans_are_filled(library):
    data = LIBRARIES[library](frame_of(pd.Series([True, None, False], dtype="boolean")))
    assert design(learn("k.fillna(False)", data), data)[:3, 0].tolist() == [1, 0, 0]


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize("column", ["y", "w"])
def test_a_bad_value_is_named_by_its_row_in_the_users_frame(column):
    data = pd.DataFrame({"x": [np.nan, np.nan, 1, 2, 3], "y": 1, "w": 1}, list("abcde"))
    data.loc["d", column] = -1
    with pytest.raises(ValueError, match=r"at row 3 \(index d\)\. "):
        fa.Poisson.from_formula("y ~ x", data, missing="drop", weights="w")
