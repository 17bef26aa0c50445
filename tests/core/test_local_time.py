import io
import signal
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import polars as pl
import pytest

from latentwatch import LatentwatchError, Model
from latentwatch.feeds.clock_changes import follow_clock_changes
from latentwatch.formats.series import read_times
from latentwatch.formats.timestamps import meanings, to_times
from latentwatch.simulator import simulate
from latentwatch.state import History
from latentwatch.tables.reader import Reader
from latentwatch_service.storage.settings import Settings
from latentwatch_training import Recipe
from latentwatch_training.data.rows import select_rows
from tests.records import FAULTY, HEALTHY
from tests.rig import PUMPS, Service, run

BERLIN = "Europe/Berlin"
AUTUMN = datetime(2025, 10, 26, 1, tzinfo=UTC).timestamp()  # 03:00 becomes 02:00
SPRING = datetime(2026, 3, 29, 1, tzinfo=UTC).timestamp()
HOUR = 3600


def wall(instants, zone=BERLIN):
    return [str(datetime.fromtimestamp(x, ZoneInfo(zone)).replace(tzinfo=None)) for x in instants]


def around(change, period, hours=3):
    return np.arange(change - hours * HOUR, change + hours * HOUR, period)


def resolved(times, assets=None, arrivals=None, cuts=(), zone=BERLIN, max_assets=10):
    history, parts, assets = History(), [], assets or ["a"] * len(times)
    for start, stop in pairwise([0, *cuts, len(times)]):
        own = to_times(times[start:stop], None, zone)
        arrived = None if arrivals is None else np.asarray(arrivals)[start:stop]
        slots = history.assign_slots(assets[start:stop], max_assets)
        parts.append(follow_clock_changes(history, slots, own, arrived))
    return np.concatenate(parts).tolist()


def pumps(instants):
    return simulate(len(instants), pumps=1, seed=3).with_columns(time=pl.Series(wall(instants)))


@pytest.mark.parametrize(
    "zone", [BERLIN, "Australia/Lord_Howe", "America/Santiago", "Asia/Kolkata", "Pacific/Apia"]
)
def test_both_meanings_agree_with_zoneinfo(zone):
    random = np.random.default_rng(0)
    minutes = [*random.integers(-2e7, 2e7, 2000).tolist(), *range(0, 366 * 1440, 30)]
    moments = [datetime(2011, 1, 1) + timedelta(minutes=x) for x in minutes]
    first, second = (
        np.array([x.replace(tzinfo=ZoneInfo(zone), fold=fold).timestamp() for x in moments])
        for fold in (0, 1)
    )
    earliest, latest = meanings(list(map(str, moments)), None, zone)
    assert np.array_equal(earliest, first)
    assert np.array_equal(latest, np.maximum(first, second))
    assert np.array_equal(read_times(pl.Series(moments), None, zone).seconds, first)


def test_only_times_with_no_offset_follow_the_zone():
    cells = ["2026-01-01 01:00", "1.1.2026 1:00", "2026-01-01T00:00Z", "1.1.2026 2:00 +02:00"]
    cells += ["1767225600", "17", "never"]
    expected = [1_767_225_600] * 5 + [17, np.nan]
    np.testing.assert_equal(to_times(cells, None, BERLIN).seconds, expected)
    for count in range(1, len(cells) + 1):
        seconds = read_times(pl.Series(cells[:count]), None, BERLIN).seconds
        np.testing.assert_equal(seconds, expected[:count])


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("period", [7, 60, 600, 900, 1800, 2700, 3600])
@pytest.mark.parametrize(
    ("zone", "change"), [(BERLIN, AUTUMN), (BERLIN, SPRING), ("America/Santiago", 1_743_908_400)]
)
def test_a_series_goes_through_a_clock_change(zone, change, period, copies):
    instants = around(change, period).repeat(copies).tolist()
    assert resolved(wall(instants, zone), zone=zone) == instants


@pytest.mark.parametrize("period", [60, 900, 1800])
def test_half_an_hour_may_repeat(period):
    zone, instants = "Australia/Lord_Howe", around(1_743_865_200, period).tolist()
    assert resolved(wall(instants, zone), zone=zone) == instants


@pytest.mark.parametrize("period", [2, 60, 3600])
def test_seconds_of_disorder_are_no_clock_change(period):
    instants = around(AUTUMN + 5, period).repeat(3)
    instants = (instants + np.random.default_rng(1).integers(-4, 5, len(instants))).tolist()
    assert resolved(wall(instants)) == instants


def test_arrivals_place_a_live_stream_but_not_a_buffer():
    begins, buffered = np.arange(AUTUMN + 600, AUTUMN + 2 * HOUR, 60), around(AUTUMN, 60, 1.5)
    resumes = np.r_[buffered[:20], begins]
    for instants in (begins, resumes):
        assert resolved(wall(instants), arrivals=instants + 2) == instants.tolist()
    assert resolved(wall(buffered), arrivals=buffered.clip(AUTUMN + 1800)) == buffered.tolist()
    late = buffered.copy()
    late[70] -= 1200
    assert resolved(wall(late), arrivals=buffered) == late.tolist()


def test_an_asset_with_no_slot_goes_by_its_arrival():
    instants = [AUTUMN - 600, AUTUMN + 600]
    assert resolved(wall(instants), ["a", "b"], instants, max_assets=1) == instants


@pytest.mark.parametrize("seed", range(4))
def test_batching_changes_nothing(seed):
    random = np.random.default_rng(seed)
    instants = np.sort(random.choice(around(AUTUMN, [20, 600, 1800, 3600][seed], 60), 300))
    instants = np.sort(np.r_[instants, around(AUTUMN, 120)]) + random.choice([0, 0, 3, -900], 480)
    times, assets = wall(instants), random.choice(list("abc"), 480).tolist()
    arrivals = instants + random.choice([0, HOUR, 9 * HOUR], 480) if seed % 2 else None
    whole = resolved(times, assets, arrivals)
    for cuts in (range(1, 480), sorted(random.choice(480, 30))):
        assert resolved(times, assets, arrivals, cuts) == whole


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("kind", ["csv", "parquet", "xlsx", "jsonl", "mixed.csv"])
def test_files_of_every_kind_keep_the_repeated_hour(kind, step, tmp_path):
    instants, path = around(AUTUMN, 600)[::step], tmp_path / f"plant.{kind}"
    table = pumps(instants)
    if kind == "mixed.csv":
        table[0, "time"] = datetime.fromtimestamp(instants[0], UTC).isoformat()
    else:
        table = table.with_columns(pl.col("time").str.to_datetime())
    writers = {"parquet": table.write_parquet, "xlsx": table.write_excel}
    (writers | {"jsonl": table.write_ndjson}).get(kind, table.write_csv)(path)
    assert Reader(time_zone=BERLIN).read([path])["time"].dt.epoch("s").to_list() == list(instants)


@pytest.mark.parametrize("step", [1, -1])
def test_a_long_table_is_followed_tag_by_tag(step, tmp_path):
    instants = around(AUTUMN, 1800)
    wide = pl.DataFrame({"time": wall(instants), "oil": instants, "press": -instants})
    wide.unpivot(index="time", variable_name="tag")[::step].write_csv(tmp_path / "long.csv")
    table = Reader(time_zone=BERLIN).read([tmp_path / "long.csv"])
    assert table["time"].dt.epoch("s").to_list() == table["oil"].to_list() == list(instants)


@pytest.mark.parametrize("change", [AUTUMN, SPRING])
def test_frames_score_as_with_true_times(change, model):
    instants = around(change, 1, 0.05)
    table, local = pumps(instants), model.with_time_zone(BERLIN)
    expected = model.score(table.with_columns(time=instants)).score
    dated = table.with_columns(pl.col("time").str.to_datetime())
    for frame in (table, dated, dated.to_pandas()):
        assert np.array_equal(local.score(frame).score, expected)
    assert np.array_equal(local.score(table.reverse()).score[::-1], expected)
    history = History()
    halves = [local.score(half, history=history).score for half in table.iter_slices(180)]
    np.testing.assert_allclose(np.concatenate(halves), expected, 1e-5)
    assert not np.array_equal(local.with_time_zone(None).score(table).score, expected)


def test_training_periods_follow_the_zone():
    table = pumps(around(AUTUMN, 600, 30))
    day = {"start": "2025-10-26", "until": "2025-10-26", "time_zone": BERLIN}
    rows = select_rows(table, Recipe(**day))
    assert rows.seconds.tolist() == list(np.arange(AUTUMN - 3 * HOUR, AUTUMN + 22 * HOUR, 600))
    assert rows.profile.columns.time_zone == BERLIN
    rows = select_rows(table, Recipe(**day, exclude="2025-10-26 02:00..2025-10-26 02:59"))
    assert len(rows.seconds) == 23 * 6


@pytest.mark.parametrize("zone", ["Mars/Olympus", "Europe", "../etc", ""])
def test_an_unknown_zone_is_refused(zone, model):
    for use in (Recipe, Reader, lambda time_zone: model.with_time_zone(time_zone)):
        with pytest.raises(LatentwatchError, match="is not a time zone"):
            use(time_zone=zone)


def test_a_zone_stays_in_the_settings_until_it_is_changed():
    old = Settings.decode(b'{"format": 2, "model": "a", "given": "a"}')
    assert old.with_time_zone(None) is old and Model.load(PUMPS, "cpu").manifest.time_zone is None
    stored = Settings.decode(msgspec.json.encode(old.with_time_zone(BERLIN)))
    assert stored.with_time_zone(None).time_zone == BERLIN
    assert stored.with_time_zone("model").time_zone is None


def test_score_finds_no_silence_in_spring_and_writes_offsets(tmp_path):
    pumps(around(SPRING, 1, 0.05)).write_csv(data := tmp_path / "spring.csv")
    outputs = "-o", tmp_path / "scores.csv", "--incidents", tmp_path / "incidents.csv"
    assert run("score", PUMPS, data, *outputs, "--time-zone", BERLIN).returncode == 0
    assert "silent" not in (tmp_path / "incidents.csv").read_text()
    assert "2026-03-29T03:00:00.000000+0200" in (tmp_path / "scores.csv").read_text()


def test_the_service_stays_in_the_second_pass_after_a_kill(redis, name):
    def records(readings, start, stop):
        times = wall(np.arange(AUTUMN + start, AUTUMN + stop))
        return [readings | {"asset": "pump-1", "time": time} for time in times]

    with Service(redis, "--time-zone", BERLIN, name=name) as service:
        service.client.send(records(HEALTHY, -20, 10))
        service.drained()
        service.stop(signal.SIGKILL)
    with Service(redis, name=name) as service:
        assert service.status()["time_zone"] == BERLIN
        long = pl.DataFrame(records(HEALTHY, 10, 15)).unpivot(index=["asset", "time"])
        service.post("/v1/records", long.write_csv()).raise_for_status()
        table = pl.DataFrame(records(HEALTHY, 15, 20)).with_columns(
            pl.col("time").str.to_datetime()
        )
        table.write_ipc_stream(arrow := io.BytesIO())
        service.post("/v1/records", arrow.getvalue()).raise_for_status()
        for record in records(FAULTY, 20, 35):
            redis.client.xadd(service.key("records"), record)
        service.drained()
        started = {x["kind"]: x["started"] for x in service.client.incidents()}
        assert started["anomaly"] == "2025-10-26T01:00:20.000+00:00" and "silent" not in started
        period = {
            "detector": name,
            "since": "2025-10-26T01:00:30Z",
            "until": "2025-10-26T01:00:31Z",
        }
        assert len(service.http.get("/v1/anomalies", params=period).json()["entries"]) == 2
