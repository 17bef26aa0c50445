from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentwatch import LatentwatchError
from latentwatch.sessions import daily_features
from latentwatch.tables.roles import SESSION_FEATURES

MIDNIGHT = datetime(2026, 3, 1)


def log(*spans):
    rows = [("car", *(MIDNIGHT + timedelta(minutes=minute) for minute in span)) for span in spans]
    return pl.DataFrame(rows, ["asset", "start", "end"], orient="row")


def features(table, **options):
    return daily_features(table, **options).select(SESSION_FEATURES).rows()


def test_the_papers_example_of_gaps_gives_1_4():
    [day] = features(log((0, 10), (45, 50), (55, 60), (65, 70), (72, 80), (83, 90)))
    assert day == (90 * 60, 50 * 60, 6, pytest.approx(1.4, abs=0.005))


def test_a_day_with_one_session_has_no_gaps():
    assert features(log((60, 90))) == [(1800, 0, 1, 0)]


def test_sessions_that_overlap_touch_or_nest_are_one():
    assert features(log((0, 100), (10, 20), (30, 40), (100, 120), (130, 140))) == [
        (8400, 600, 2, 0)
    ]


def test_a_session_counts_in_each_day_that_it_runs_into():
    days = daily_features(log((1380, 2 * 1440 + 30), (3 * 1440 - 10, 3 * 1440)))
    assert days["time"].to_list() == [date(2026, 3, day) for day in (1, 2, 3)]
    assert days["total_seconds"].to_list() == [3600, 86_400, 86_400]
    assert days["sessions"].to_list() == [1, 1, 2]


def test_days_end_at_the_local_midnight_also_when_the_clocks_change():
    table = pl.DataFrame(
        {"asset": [1], "start": ["2026-03-28T22:00Z"], "end": ["2026-03-29T23:30:00+01:00"]}
    )
    assert [day[0] / 3600 for day in features(table, time_zone="Europe/Rome")] == [1, 23, 0.5]


@pytest.mark.parametrize("unit", [1, 1000, 10**9])
def test_unix_times_are_read_in_any_unit(unit):
    table = pl.DataFrame(
        {"asset": [1], "start": [1_767_225_600 * unit], "end": [1_767_225_660 * unit]}
    )
    assert daily_features(table).row(0) == (date(2026, 1, 1), 1, 60, 0, 1, 0)


@given(st.lists(st.tuples(st.integers(0, 4000), st.integers(1, 2000)), min_size=1, max_size=8))
def test_features_agree_with_marking_each_minute(sessions):
    online = np.zeros(5 * 1440, bool)
    for start, length in sessions:
        online[start : start + length] = True
    expected = []
    for minutes in map(np.flatnonzero, online.reshape(5, -1)):
        if len(minutes):
            gaps = 60 * (np.diff(minutes)[np.diff(minutes) > 1] - 1)
            variation = gaps.std(ddof=1) / gaps.mean() if len(gaps) > 1 else 0
            expected.append((60 * (np.ptp(minutes) + 1), gaps.sum(), len(gaps) + 1, variation))
    np.testing.assert_allclose(
        features(log(*((a, a + b) for a, b in sessions))), expected, atol=1e-9
    )


def test_unusable_sessions_are_counted_and_the_rest_kept(caplog):
    table = log((0, 10), (30, 20), (40, 50))
    table[2, "end"] = None
    assert features(table) == [(600, 0, 1, 0)]
    assert "1 sessions that end before they start. The first is data row 2" in caplog.text
    assert "1 sessions that have no asset, start or end" in caplog.text


def test_a_time_that_could_be_misread_is_named():
    table = pl.DataFrame({"asset": [1], "start": ["01/02/2026 10:00"], "end": ["01/02/2026 11:00"]})
    with pytest.raises(LatentwatchError, match="01/02/2026"):
        daily_features(table)


def test_real_charging_sessions_keep_their_categories(public_data):
    days = daily_features(
        public_data / "fleet" / "charging_sessions.csv",
        asset_column="userId",
        start_column="created",
        end_column="ended",
        keep=["locationId", "platform"],
    )
    assert days["asset"].n_unique() == 85
    assert days["sessions"].sum() > 3300
    assert set(days["platform"]) == {"android", "ios", "web"}
