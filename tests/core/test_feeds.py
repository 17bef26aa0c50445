"""Records as plants send them: tag by tag, by exception, at other rates, twice, and late."""

import json
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentwatch import History
from latentwatch.feeds.feeds import Delivery
from latentwatch.formats.frame import to_batch
from latentwatch.formats.json import JsonReader
from latentwatch.formats.local_time import Times
from latentwatch.formats.records import combine
from latentwatch.incidents.tracker import Tracker
from latentwatch.incidents.types import Rules
from latentwatch.pipeline import Pipeline
from latentwatch.simulator import Fault, simulate
from latentwatch.tables import text
from latentwatch.tables.reader import Reader
from latentwatch_cli.commands.score import score as score_command
from latentwatch_training import train
from tests import deliveries
from tests.deliveries import DELIVERIES, in_seconds, incidents
from tests.records import SENSORS
from tests.rig import PUMPS

ROW = pl.int_range(pl.len())
HEALTHY = in_seconds(simulate(1500, pumps=1, seed=7))
FAULTY = in_seconds(
    simulate(1500, pumps=1, seed=7, faults=[Fault("worn bearing", "pump-1", 600, 900)])
)


def delivered(way, table, seed=0):
    return DELIVERIES[way](table, 1.0, np.random.default_rng(seed))


def opened(model, records):
    entries = (x for x in incidents(model, records) if x.state == "opened")
    return [(x.kind, x.top_sensors[0].name if x.top_sensors else x.sensors) for x in entries]


def as_long(records):
    long = records.unpivot(index=["time", "asset"], variable_name="tag")
    return long.drop_nulls().sort("time", maintain_order=True)


@pytest.mark.parametrize("way", DELIVERIES)
def test_one_fault_gives_one_incident_and_healthy_data_none_however_it_is_delivered(model, way):
    for seed in range(8):
        assert opened(model, delivered(way, FAULTY, seed)) == [("anomaly", "vibration")]
        assert opened(model, delivered(way, HEALTHY, seed)) == []
        assert model.score(delivered(way, HEALTHY, seed)).is_anomaly.mean() < 0.003


@pytest.mark.parametrize("way", ["a tag a message", "by exception"])
def test_a_long_table_goes_through_the_same_stage(model, way):
    records = delivered(way, FAULTY)
    by_row, by_record = model.score(as_long(records)).score, model.score(records).score
    np.testing.assert_allclose(by_row, by_record[:: len(records) // len(by_row)], 1e-4)


def test_tags_score_as_the_rows_that_they_make(model):
    by_tag = model.score(delivered("a tag a message", FAULTY)).score
    np.testing.assert_allclose(by_tag, model.score(FAULTY).score.repeat(len(SENSORS)), 1e-4)


@pytest.mark.parametrize("way", ["5 times faster", "all twice"])
def test_early_rows_and_repeats_leave_the_state_alone(model, way):
    scores = model.score(delivered(way, FAULTY)).score
    np.testing.assert_allclose(
        scores[:: len(scores) // len(FAULTY)], model.score(FAULTY).score, 1e-4
    )


@pytest.mark.parametrize("shift", [-3600, -1.7e9, 2.2e9, 500])
def test_a_stray_time_changes_no_other_score(model, shift):
    stray = FAULTY[700].with_columns(pl.col("time") + shift, vibration=1.0)
    scores = model.score(pl.concat([FAULTY[:700], stray, FAULTY[700:]])).score
    np.testing.assert_allclose(np.delete(scores, 700), model.score(FAULTY).score, 1e-4)


def test_a_partial_stray_is_rejected_and_counted_at_the_end_of_a_file(tmp_path, caplog):
    stray = HEALTHY[:1].select(pl.col("time") + 3600, "asset", "flow")
    pl.concat([HEALTHY[:9], stray, HEALTHY[9:20]], how="diagonal").write_csv(tmp_path / "in.csv")
    score_command(PUMPS, [tmp_path / "in.csv"], tmp_path / "out.parquet", device="cpu")
    rejected = pl.read_parquet(tmp_path / "out.parquet")["rejected"]
    assert rejected.is_not_null().arg_true().to_list() == [9]
    assert "1 rows are out of time order" in caplog.text


@pytest.mark.parametrize("stamp", [0.0, 4e9])
def test_a_clock_that_starts_wrong_or_goes_wrong_for_a_while_hides_and_doubles_nothing(
    model, stamp
):
    for first, last in ((0, 0), (0, 50), (590, 620), (700, 710)):
        time = pl.when(ROW.is_between(first, last)).then(stamp + ROW).otherwise("time")
        [_, closed] = incidents(model, FAULTY.with_columns(time=time))
        assert closed.top_sensors[0].name == "vibration"
        assert closed.duration_seconds == pytest.approx(310, abs=20)


def test_a_backfill_shows_its_own_fault_and_leaves_the_live_one_open(model):
    old = in_seconds(
        simulate(400, pumps=1, faults=[Fault("blocked cooling fan", "pump-1", 100, 200)])
    )
    records = pl.concat([FAULTY[:700], old.with_columns(pl.col("time") - 1e5), FAULTY[700:]])
    entries = [(x.state, x.top_sensors[0].name) for x in incidents(model, records)]
    assert entries == [
        ("opened", "vibration"),
        ("opened", "temperature"),
        ("closed", "temperature"),
        ("closed", "vibration"),
    ]
    live = np.delete(model.score(records).score, np.s_[700:1100])
    np.testing.assert_allclose(live, model.score(FAULTY).score, 1e-4)


def test_a_file_that_is_sent_again_shows_its_fault_again(model):
    twice = pl.concat([FAULTY, FAULTY])
    assert opened(model, twice) == [("anomaly", "vibration")] * 2
    np.testing.assert_allclose(*model.score(twice).score.reshape(2, -1), 1e-4)


@pytest.mark.parametrize("way", ["a tag a message", "by exception"])
def test_a_tag_that_stops_is_reported_as_missing(model, way):
    records = delivered(way, HEALTHY)
    records = records.with_columns(pl.when(pl.col("time") < HEALTHY["time"][500]).then("vibration"))
    assert ("missing", ["vibration"]) in opened(model, records)
    assert model.score(records).missing[len(records) - 1] == ["vibration"]


def tags_with(table, change):
    """A tag a message, with no jitter, after a change to the long table."""
    long = change(as_long(table)).with_row_index()
    return long.pivot("tag", index=["index", "time", "asset"], values="value").drop("index")


IS_VIBRATION = pl.col("tag") == "vibration"
SECOND = pl.col("time") - HEALTHY["time"][0]
CHANCE = np.random.default_rng(0).random(HEALTHY.height * len(SENSORS))
ROUGH_TAGS = {
    "in any order over three periods": lambda x: x.sort(pl.col("time") + 3 * CHANCE),
    "one stamped two periods behind": lambda x: x.with_columns(pl.col("time") - 2 * IS_VIBRATION),
    "a tenth lost": lambda x: x.filter((CHANCE > 0.1) | (x["time"] == x["time"][0]).to_numpy()),
    "one polled slowly": lambda x: x.filter((pl.col("tag") != "temperature") | (SECOND % 10 == 0)),
    "in batches that all come twice": lambda x: pl.concat(
        y for y in x.iter_slices(60) for _ in "ab"
    ),
}


@pytest.mark.parametrize("way", ROUGH_TAGS)
def test_tags_that_lag_get_lost_or_come_again_give_the_same_incident(model, way):
    assert opened(model, tags_with(FAULTY, ROUGH_TAGS[way])) == [("anomaly", "vibration")]
    assert opened(model, tags_with(HEALTHY, ROUGH_TAGS[way])) == []


def test_a_slowly_polled_tag_whose_first_changes_are_small_may_still_move_far(model):
    table = in_seconds(simulate(1500, pumps=1, seed=12))[:150]
    records = tags_with(table, lambda x: x.filter((pl.col("tag") != "flow") | (SECOND % 30 == 0)))
    assert opened(model, records) == []


def test_two_messages_with_half_the_sensors_each_make_one_row(model):
    first, second = (FAULTY.select("time", "asset", *half) for half in (SENSORS[:3], SENSORS[3:]))
    halves = pl.concat([first, second.with_columns(pl.col("time") + 0.007)], how="diagonal")
    assert opened(model, halves.sort("time")) == [("anomaly", "vibration")]


@pytest.mark.parametrize("size", [100, 250])
def test_batches_that_are_sent_again_give_no_second_incident(model, size):
    records = pl.concat(part for part in FAULTY.iter_slices(size) for _ in range(2))
    assert opened(model, records) == [("anomaly", "vibration")]


def test_values_stop_being_held_when_an_asset_sends_whole_rows_again(model):
    records = HEALTHY.with_columns(pl.when(~ROW.is_in([497, 498])).then(pl.col(SENSORS[2:])))
    records = records.with_columns(pl.when(ROW < 500).then("flow"))
    assert opened(model, records) == [("missing", ["flow"])]
    assert model.score(records).is_anomaly.sum() < 3


def with_gaps(table, sent):
    """`sent` says which cells are. One record near the start is partial."""
    sent[30, 1:] = False
    cells = np.where(sent, table.select(SENSORS).to_numpy(), np.nan)
    return table.with_columns(pl.DataFrame(cells, SENSORS, nan_to_null=True))


def test_a_feed_by_exception_is_held_even_if_its_records_are_seldom_partial(model):
    flow = deliveries.by_exception(HEALTHY, 1.0, None, 0.015).select("time", "flow")
    sent = np.ones((len(HEALTHY), len(SENSORS)), bool)
    sent[:, SENSORS.index("flow")] = HEALTHY["time"].is_in(flow.drop_nulls()["time"].implode())
    assert (~sent).sum() > 500
    records = with_gaps(HEALTHY, sent)
    assert max(model.score(records).missing) < 300
    assert not model.score(records).is_anomaly[300:].any()
    stopped = records.with_columns(pl.when(ROW < 900).then("vibration"))
    assert opened(model, stopped)[-1] == ("missing", ["vibration"])


@pytest.mark.parametrize("seed", range(5))
def test_readings_that_are_left_out_at_random_stay_missing(model, seed):
    sent = np.ones((len(HEALTHY), len(SENSORS)), bool)
    sent[:, :3] = np.random.default_rng(seed).random((len(HEALTHY), 3)) > 0.4
    missing = model.score(with_gaps(HEALTHY, sent)).missing
    assert {*missing, 30} == set(np.flatnonzero(~sent.all(axis=1)))


def test_a_stuck_sensor_is_found_among_tags_of_which_some_are_lost(model):
    stuck = HEALTHY.with_columns(flow=pl.when(ROW < 900).then("flow").otherwise(55.0))
    entries = incidents(model, tags_with(stuck, ROUGH_TAGS["a tenth lost"]))
    assert ("stuck", ["flow"]) in [(x.kind, x.sensors) for x in entries]


def test_two_records_from_the_future_leave_the_rest_watched(model):
    records = HEALTHY.with_columns(pl.col("time") + 86_400 * ROW.is_in([100, 101]))
    assert ("missing", ["flow"]) in opened(
        model, records.with_columns(pl.when(ROW < 900).then("flow"))
    )


@pytest.mark.parametrize("way", ["whole", "a tag a message"])
def test_two_records_from_the_future_are_no_silence_in_a_file(model, way):
    other = HEALTHY.with_columns(asset=pl.lit("pump-2"))
    records = delivered(way, HEALTHY)
    records = records.with_columns(pl.col("time") + 86_400 * ROW.is_in([600, 601]))
    assert opened(model, pl.concat([records, other.select(records.columns)])) == []


@pytest.mark.parametrize("after", [2, 100])
def test_a_real_gap_in_a_file_is_a_silence_however_few_records_follow(model, after):
    records = HEALTHY[: 100 + after].with_columns(pl.col("time") + 86_400 * (ROW >= 100))
    entries = [(x.kind, x.state, x.duration_seconds) for x in incidents(model, records)]
    assert entries == [("silent", "opened", 60), ("silent", "closed", 86_401)]


def test_a_file_that_ends_in_empty_rows_ends_in_a_silence(model):
    records = HEALTHY[:300].with_columns(pl.when(ROW < 200).then(pl.col(SENSORS)))
    assert opened(model, records) == [("silent", [])]


def test_on_a_live_stream_they_are_not_even_a_pause(model):
    times = HEALTHY["time"].to_numpy()
    stamps = times + 3600 * np.isin(np.arange(len(times)), [100, 101])
    pipeline = Pipeline(model, model.threshold, Tracker(model, model.threshold, Rules()))
    rows, _, entries, _ = pipeline.run(
        to_batch(HEALTHY, model.manifest, ["asset"]), Times(stamps), Delivery(times)
    )
    assert entries == []
    assert rows.is_live[-1398:].all()


def test_a_value_that_is_said_to_be_unchanged_is_held_and_never_stuck(model):
    records = delivered("by exception", HEALTHY)
    steady = pl.when(ROW % 10 == 0).then(pl.lit("50.0")).otherwise(pl.lit("unchanged"))
    for temperature, is_stuck in ((steady, False), (pl.lit(50.0), True)):
        sent = records.fill_null(strategy="forward").with_columns(temperature=temperature)
        assert (
            ("stuck", ["temperature"]) in [(x.kind, x.sensors) for x in incidents(model, sent)]
        ) == is_stuck
        assert not model.score(sent).missing


def test_an_absent_key_of_an_asset_that_sends_whole_rows_is_missing(model):
    absent = HEALTHY.with_columns(pl.when(ROW < 100).then("flow"))
    absent = absent.with_columns(pl.when(ROW != 200).then(pl.col(SENSORS[1:])))
    scores = model.score(absent)
    assert scores.missing[100] == scores.missing[201] == ["flow"]
    assert list(scores.rejected) == [200]


@pytest.mark.parametrize(
    ("quality", "is_missing"),
    [
        *(
            (x, True)
            for x in (
                "Bad",
                "The sensor has failed. StatusBadSensorFailure (0x808C0000)",
                0x808C0000,
                24,
                False,
            )
        ),
        *((x, False) for x in ("Good", "Uncertain", 192, 0, True, None)),
    ],
)
def test_a_bad_quality_makes_a_reading_missing_and_is_not_held(model, quality, is_missing):
    readings = as_long(HEALTHY[:10]).rename({"tag": "Sensor"}).to_dicts()
    readings[-5] |= {"quality": quality}
    items = [
        {
            "tags": x,
            "fields": {x["Sensor"]: x["value"], "Quality": x.get("quality")},
            "timestamp": x["time"],
        }
        for x in readings
    ]
    for body in (readings, items):
        batch = combine(
            [JsonReader(model.manifest).read(json.dumps(body).encode())], model.manifest
        )
        scores = model.score_batch(batch, model.threshold, History())
        assert scores.missing.get(len(batch) - 1, []) == ["flow"] * is_missing
        assert not scores.is_anomaly.any()


def test_a_long_table_holds_a_setting_and_leaves_out_bad_readings(tmp_path):
    long = as_long(HEALTHY[:200].with_columns(setting=pl.when(ROW % 150 == 0).then(ROW + 50.0)))
    is_bad = (pl.col("tag") == "flow") & (ROW % 50 == 2)
    long = long.with_columns(
        value=pl.when(~is_bad).then("value").otherwise(0), quality=192 * ~is_bad
    )
    long.write_csv(tmp_path / "long.csv")
    table = Reader().read([tmp_path / "long.csv"])
    assert table["setting"].to_list() == [50] * 150 + [200] * 50
    assert table["flow"].is_nan().any()
    assert table["flow"].min() > 10


def test_in_a_file_of_json_lines_null_is_missing_and_an_absent_key_is_held(
    model, tmp_path, monkeypatch
):
    records = [
        HEALTHY.row(0, named=True),
        *({"time": x, "asset": "pump-1", "speed": 2450} for x in HEALTHY["time"][1:30]),
    ]
    records[5] |= {"flow": None}
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    monkeypatch.setattr(text, "PIECE", 1000)
    score_command(PUMPS, [tmp_path / "in.jsonl"], tmp_path / "out.parquet", device="cpu")
    assert (
        pl.read_parquet(tmp_path / "out.parquet")["missing"].to_list() == [None] * 5 + ["flow"] * 25
    )


@pytest.fixture(scope="module")
def tight():
    """A model with every kind of history, whose last sensor moves by far less than 1% of itself."""
    return train(
        with_extras(simulate(600, pumps=2)),
        bottleneck=2,
        steps=200,
        baseline="20s",
        asset_baseline=10,
    )


def with_extras(plant):
    return plant.with_columns(
        litres=pl.col("flow").cum_sum().over("asset"), level=1000 + pl.col("flow") / 10
    )


def test_a_deadband_that_is_wider_than_a_sensor_moves_is_no_fault():
    plant = simulate(3000, pumps=1).with_columns(level=1000 + pl.col("flow") / 10)
    model = train(plant[:2000], bottleneck=2, steps=200)
    later = in_seconds(plant[2000:])
    assert opened(model, delivered("by exception", later)) == opened(model, later) == []
    stepped = later.with_columns(pl.col("level") + 30 * ROW.is_between(500, 600))
    [_, closed] = incidents(model, delivered("by exception", stepped))
    assert (closed.top_sensors[0].name, closed.duration_seconds) == (
        "level",
        pytest.approx(120, abs=20),
    )


def jumbled(seed):
    """Two assets, each with stretches that are delivered in one or two ways, and wrong times."""
    random, feeds = np.random.default_rng(seed), []
    plant = in_seconds(with_extras(simulate(240, pumps=2, seed=seed)))
    plant = plant.with_columns(pl.col("vibration") + 2 * (ROW % 150 > 100))
    ways = [*DELIVERIES.values(), lambda table, *_: table.with_columns(pl.col("time") - 50)]
    for own in plant.partition_by("asset"):
        parts = []
        for part in own.iter_slices(60):
            part = ways[random.integers(len(ways))](part, 1.0, random)
            again = [deliveries.whole, deliveries.twice, deliveries.with_stray_stamps]
            parts.append(again[random.integers(3)](part, 1.0, random).select(own.columns))
        feed = pl.concat(parts)
        feeds.append(
            feed.with_columns(
                arrival=np.cumsum(random.choice([0.01, 3], len(feed), p=[0.97, 0.03]))
            )
        )
    records = pl.concat(feeds).sort("arrival", maintain_order=True)
    pauses, leaps = (np.cumsum(random.random(len(records)) < x) for x in (0.01, 0.003))
    wrong = random.choice([0, 3600, -3600, 25], len(records), p=[0.97, 0.01, 0.01, 0.01])
    return records.with_columns(
        pl.col("arrival") + 70 * pauses, pl.col("time") + 200 * leaps + wrong, id=ROW
    )


def verdicts(model, records, cuts):
    """Through fresh objects for each piece, as if the worker had died in between."""
    saved, found, entries = None, {}, []
    for rows in [*np.split(np.arange(len(records)), sorted(cuts)), np.arange(0)]:
        history, tracker, piece = History(), Tracker(model, model.threshold, Rules()), records[rows]
        if saved:
            history.load(saved[0]), tracker.load(saved[1])
        arrivals = piece["arrival"].to_numpy() + 1.8e9
        delivery = Delivery(arrivals, arrivals[0] if len(rows) else np.inf)
        batch = to_batch(piece, model.manifest, ["asset", "id"])
        aligned, scores, new, _ = Pipeline(model, model.threshold, tracker, history).run(
            batch, Times(piece["time"].to_numpy()), delivery
        )
        for row in np.flatnonzero(~aligned.is_echo).tolist():
            assert (
                found.setdefault(scores.batch.meta["id"][row], score := scores.score[row]) is score
            )
        entries += new
        saved = history.to_bytes(history.assets), tracker.to_bytes(tracker.history.assets)
    return found, Counter((x.event_id, x.state, x.time, x.records) for x in entries)


@settings(max_examples=20)
@given(st.integers(0, 10_000), st.sampled_from([3, 30, 100]))
def test_no_verdict_or_incident_depends_on_batches_or_restarts(tight, seed, pieces):
    records = jumbled(seed)
    cuts = set(np.random.default_rng(seed).integers(1, len(records), pieces).tolist())
    (scores, entries), (expected, expected_entries) = (
        verdicts(tight, records, x) for x in (cuts, ())
    )
    assert scores == pytest.approx(expected, rel=1e-3, nan_ok=True)
    assert entries == expected_entries


def test_a_file_gives_each_record_its_rows_score_wherever_it_is_cut(model, tmp_path, monkeypatch):
    records = delivered("a tag a message", FAULTY[550:700])[:-2]
    records.write_csv(tmp_path / "in.csv")
    monkeypatch.setattr(text, "PIECE", 1000)
    score_command(PUMPS, [tmp_path / "in.csv"], tmp_path / "out.parquet", device="cpu")
    written = pl.read_parquet(tmp_path / "out.parquet")
    np.testing.assert_allclose(written["score"], model.score(records).score, 1e-4)
