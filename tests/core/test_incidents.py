import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentwatch import History
from latentwatch.feeds.feeds import Delivery
from latentwatch.formats.frame import seconds, to_batch
from latentwatch.formats.local_time import Times
from latentwatch.incidents.tracker import Tracker
from latentwatch.incidents.types import Rules
from latentwatch.pipeline import Pipeline
from latentwatch.simulator import Fault, simulate
from tests.records import SENSORS
from tests.rig import PUMPS, run

ROW = pl.int_range(pl.len())
CALM = simulate(900, pumps=1, seed=4)


def pushed(table, sensor, by, first, last):
    return table.with_columns(pl.col(sensor) + by * ROW.is_between(first, last))


def track(model, table, cuts=(), **rules):
    """Through a fresh tracker for each piece, as if the worker had died in between."""
    history, saved, entries = History(), None, []
    for rows in np.split(np.arange(len(table)), sorted(cuts)):
        tracker = Tracker(model, model.threshold, Rules(**rules))
        if saved:
            tracker.load(saved)
        batch = to_batch(table[rows], model.manifest, ["asset"])
        times = seconds(table[rows], model.manifest)
        entries += Pipeline(model, model.threshold, tracker, history).run(
            batch, Times(times), Delivery(times)
        )[2]
        saved = tracker.to_bytes(tracker.history.assets)
    return entries


def states(entries):
    return [(entry.kind, entry.state) for entry in entries]


def test_a_lone_spike_opens_nothing_unless_the_on_delay_is_one(model):
    spiked = pushed(CALM, "vibration", 9, 100, 100)
    assert track(model, spiked) == []
    assert states(track(model, spiked, on_delay=1)) == [
        ("anomaly", "opened"),
        ("anomaly", "closed"),
    ]


@pytest.mark.parametrize(
    "kind", ["worn bearing", "drifting pressure sensor", "blocked cooling fan"]
)
def test_a_fault_of_300_records_opens_once_and_closes_once(model, kind):
    plant = simulate(900, faults=[Fault(kind, "pump-2", 300, 600)], seed=4)
    opened, closed = track(model, plant)
    assert (opened.state, closed.state, closed.asset) == ("opened", "closed", "pump-2")
    assert opened.incident_id == closed.incident_id
    assert closed.duration_seconds == pytest.approx(310, abs=20)
    assert closed.peak == pytest.approx(model.score(plant).score.max())
    assert closed.top_sensors[0].name in ("vibration", "pressure", "temperature")


def test_a_dip_shorter_than_the_off_delay_does_not_split_an_incident(model):
    twice = pushed(pushed(CALM, "vibration", 2, 100, 130), "vibration", 2, 175, 200)
    assert len(track(model, twice, off_delay=40)) == 2
    assert len(track(model, twice, off_delay=3)) == 4
    assert len(track(model, twice, deadband=0.999)) == 1


def test_the_fading_of_a_fault_is_no_re_alarm(model):
    for seed in range(12):
        fault = Fault("drifting pressure sensor", "pump-1", 200, 400)
        entries = track(model, simulate(500, pumps=1, faults=[fault], seed=seed))
        assert [entry.state for entry in entries] == ["opened", "closed"]


@pytest.mark.parametrize(
    ("slower", "on_delay", "records"),
    [(1, 60, 60), (10, 60, 6), (10, 20, 3), (10, 3, 3), (10, 1, 1)],
)
def test_the_on_delay_counts_periods_but_takes_a_few_records(model, slower, on_delay, records):
    table = pushed(CALM, "vibration", 2, 300, 500).gather_every(slower)
    for cuts in ((), range(1, len(table), 4)):
        opened, _ = track(model, table, cuts, on_delay=on_delay)
        assert (opened.records, opened.duration_seconds) == (records, slower * (records - 1))


@pytest.mark.parametrize("slower", [1, 10])
def test_a_re_alarm_takes_as_long_in_a_slower_feed(model, slower):
    worse = pushed(pushed(CALM, "vibration", 2, 100, 500), "vibration", 20, 200, 500)
    _, realarmed, _ = track(model, worse.gather_every(slower), on_delay=60)
    assert realarmed.duration_seconds == 160 - slower


@pytest.mark.parametrize(("sensor", "by"), [("vibration", 8), ("temperature", 25)])
def test_an_open_incident_re_alarms_when_the_score_jumps_or_a_new_sensor_leads(model, sensor, by):
    rules = {} if sensor == "vibration" else {"realarm_factor": 1e9}
    worse = pushed(pushed(CALM, "vibration", 1, 100, 500), sensor, by, 300, 500)
    entries = track(model, worse, **rules)
    assert [entry.state for entry in entries] == ["opened", "realarmed", "closed"]
    assert entries[1].top_sensors[0].name == sensor


def test_a_sensor_that_is_missing_or_stuck_is_an_incident_of_its_own(model):
    during = ROW.is_between(100, 300)
    table = CALM.with_columns(
        pl.when(~during).then("flow"), vibration=pl.when(during).then(1.6).otherwise("vibration")
    )
    entries = [entry for entry in track(model, table) if entry.kind != "anomaly"]
    assert [(entry.kind, *entry.sensors, entry.state) for entry in entries] == [
        ("missing", "flow", "opened"),
        ("stuck", "vibration", "opened"),
        ("missing", "flow", "closed"),
        ("stuck", "vibration", "closed"),
    ]


def test_a_missing_sensor_is_found_at_the_same_row_wherever_a_batch_ends(model):
    for first in range(100, 107):
        table = CALM[:150].with_columns(pl.when(first > ROW).then("flow"))
        [whole], [cut] = track(model, table), track(model, table, [first])
        assert (cut.kind, cut.time) == ("missing", whole.time)


def test_empty_rows_are_silence(model):
    entries = track(
        model, CALM.with_columns(pl.when(~ROW.is_between(100, 399)).then(pl.col(SENSORS)))
    )
    assert states(entries) == [("silent", "opened"), ("silent", "closed")]
    assert entries[1].duration_seconds == 301


@settings(max_examples=15)
@given(st.sets(st.integers(1, 1199), max_size=20))
def test_incidents_do_not_depend_on_batches_or_restarts(model, cuts):
    plant = simulate(400, pumps=3, faults=[Fault("worn bearing", "pump-1", 50, 120)], seed=1)
    plant = pushed(plant, "pressure", 3, 600, 700).with_columns(
        pl.when(~ROW.is_between(750, 950)).then("flow")
    )
    plant = plant.with_columns(pl.col("time") + pl.duration(hours=ROW // 1000))
    whole, pieces = (
        [(x.event_id, x.state, x.time) for x in track(model, plant, c)] for c in ((), cuts)
    )
    assert len(whole) >= 20
    assert pieces == whole


def test_the_backtest_lists_incidents_with_their_rate_and_time_in_alarm(tmp_path):
    simulate(864, pumps=2, faults=[Fault("worn bearing", "pump-2", 300, 600)]).write_csv(
        tmp_path / "in.csv"
    )
    files = [
        tmp_path / "in.csv",
        "-o",
        tmp_path / "out.csv",
        "--incidents",
        tmp_path / "incidents.csv",
    ]
    result = run("score", PUMPS, *files, "--rule", "on_delay=5")
    assert "1 incidents (1 anomaly), or 100.12 a day; assets were in alarm 18." in result.stdout
    table = pl.read_csv(tmp_path / "incidents.csv")
    assert table.select("state", "asset").rows() == [("opened", "pump-2"), ("closed", "pump-2")]
    assert table["records"][0] == 5
    assert "unknown field `delay`" in run("score", PUMPS, *files, "--rule", "delay=5").stderr
