"""A record gets the same verdict in every form in which it can be sent or saved."""

import csv
import io
import json
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from latentwatch import History
from latentwatch.columns import Columns
from latentwatch.formats import block
from latentwatch.formats.frame import seconds, to_batch
from latentwatch.formats.json import JsonReader
from latentwatch.formats.local_time import Times
from latentwatch.formats.timestamps import to_seconds
from latentwatch.simulator import simulate
from latentwatch.tables.sources import as_table
from latentwatch_service.api.body import decode_bodies
from latentwatch_service.worker.entries import decode_entries
from tests.records import FAULTY, SENSORS

# With three decimals, 55.123 could also be a table's way to write 55123.
PLANT = (simulate(8, pumps=1, seed=2).select(SENSORS) + 0.0001).to_dicts()
START = datetime(2026, 1, 31, 8, tzinfo=UTC)
WORDS = ["", "Bad", "n/a", "NaN", "null", "I/O Timeout", "unavailable", "?", "no; not now"]
SPELLINGS = [str, str.upper, str.title, " {} ".format, lambda name: f"{name[0]} {name[1:]}"]
NUMBERS = [
    float,
    round,
    repr,
    " {} ".format,
    "{:e}".format,
    "{:,.2f}".format,
    lambda value: f"{value:.2f}".replace(".", ","),
]
TIMES = [
    datetime.isoformat,
    datetime.timestamp,
    lambda time: round(time.timestamp() * 1000),
    lambda time: time.astimezone(timezone(timedelta(hours=5.5))).isoformat(),
    "{:%F %T}".format,
    "{:%d.%m.%Y %T}".format,
    "{:%m/%d/%Y %I:%M:%S %p}".format,
]


@st.composite
def records(draw):
    """One sender's records. One sensor is always a number, or a row could be one of units."""
    keys = {name: draw(st.sampled_from(SPELLINGS))(name) for name in [*SENSORS, "asset", "time"]}
    odd = st.sampled_from([*WORDS, None, True, "false", "inf", 1e39])
    write_time, found = draw(st.sampled_from(TIMES)), []
    for second, row in enumerate(PLANT[: draw(st.integers(1, len(PLANT)))]):
        record = {name: draw(st.sampled_from(NUMBERS))(value) for name, value in row.items()}
        record |= draw(st.dictionaries(st.sampled_from(SENSORS[1:]), odd))
        record["asset"] = draw(
            st.sampled_from(["pump-1", "007", 7, "1.10", "a,b", None, "x" * 257])
        )
        record["time"] = write_time(START + timedelta(seconds=second))
        found.append({keys[name]: value for name, value in record.items()} | {"note": "ignored"})
    return draw(st.permutations(list(found[0]))), found


def text(value):
    return "" if value is None else str(value)


def said(record):
    """What an empty cell is to a table, a key that is left out is to JSON."""
    return {key: value for key, value in record.items() if value is not None}


def as_csv(keys, rows, separator):
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([keys, *([x[k] for k in keys] for x in rows)])
    return file.getvalue().encode()


def as_frame(keys, rows):
    def column(cells):
        is_numeric = all(type(cell) is float or cell is None for cell in cells)
        return cells if is_numeric else [None if cell is None else str(cell) for cell in cells]

    return pl.DataFrame({key: column([row[key] for row in rows]) for key in keys})


def as_telegraf(row):
    plain = {"".join(key.lower().split()): key for key in row}
    fields = said({plain[name]: row[plain[name]] for name in SENSORS})
    tags = {plain["asset"]: row[plain["asset"]]}
    return {"name": "pump", "tags": tags, "fields": fields, "timestamp": row[plain["time"]]}


def every_form(keys, rows, model, folder):
    """The name, batch and times of each form."""
    reader, frame = JsonReader(model.manifest), as_frame(keys, rows)
    lines = [json.dumps(said({key: row[key] for key in keys})).encode() for row in rows]
    bodies = {
        "JSON": json.dumps(list(map(said, rows))).encode(),
        "JSON Lines": b"\n".join(lines),
        "Telegraf": json.dumps({"metrics": list(map(as_telegraf, rows))}).encode(),
        "CSV": as_csv(keys, rows, ","),
        "CSV with semicolons": as_csv(keys, rows, ";"),
        "Arrow": frame.write_ipc_stream(None).getvalue(),
        "block": block.encode(to_batch(frame, model.manifest, model.manifest.meta), model.sensors),
    }
    batches = {form: decode_bodies([body], reader).batch for form, body in bodies.items()}
    batches["requests"] = decode_bodies(lines, reader).batch
    pairs = [[x.encode() for key in keys for x in (key, text(row[key]))] for row in rows]
    for form, entries in (("pairs", pairs), ("entries", [[b"body", line] for line in lines])):
        batches[form] = decode_entries([(b"1-0", entry) for entry in entries], reader).batch
    yield from ((form, batch, model.times(batch).seconds) for form, batch in batches.items())

    frame.write_parquet(folder / "Parquet")
    for form in ("CSV", "JSON", "JSON Lines"):
        (folder / form).write_bytes(bodies[form])
    for source in (frame, *(folder / form for form in ("Parquet", "CSV", "JSON", "JSON Lines"))):
        table = as_table(source, model.manifest)
        batch = to_batch(table, model.manifest, ["asset"])
        yield f"{getattr(source, 'name', 'frame')} file", batch, seconds(table, model.manifest)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(records())
def test_any_record_gets_the_same_verdict_in_every_form(model, tmp_path, sent):
    expected = None
    for form, batch, times in every_form(*sent, model, tmp_path):
        scores = model.score_batch(batch, model.threshold, History(), Times(times))
        usable = [row for row in range(len(batch)) if row not in batch.rejected]
        verdict = {
            "scores": pytest.approx(np.nan_to_num(scores.score, nan=-1).tolist(), 1e-6),
            "missing": scores.missing,
            "assets": [batch.assets()[row] for row in usable],
            "times": times.tolist(),
        }
        expected = expected or verdict | {"scores": verdict["scores"].expected}
        assert verdict == expected, (form, sent)


def test_faulty_records_with_other_capitals_open_an_incident_for_their_asset(service):
    record = {name.title(): value for name, value in FAULTY.items()} | {"Asset": "capitals"}
    as_json = service.post("/v1/score", record).json()
    assert as_json == service.post("/v1/score", pl.DataFrame(record).write_csv()).json()
    assert as_json["is_anomaly"] == [True]
    service.post("/v1/records", [record] * 50)
    service.drained()
    opened = [x["kind"] for x in service.client.incidents() if x["asset"] == "capitals"]
    assert "anomaly" in opened


DAYS = {"time_column": "Day", "clock_column": "Hour", "date_order": "dmy"}
ROW = {"a": 1.5, "b": 2.5, "c": 3.5, "d": 4.5}


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        ({}, [ROW | dict.fromkeys("bcd", "Bad"), ROW]),
        ({}, [{"a": 0, "b": 1, "c": 2, "d": 3}, ROW]),
        ({}, [{"time": x} | ROW for x in ("20260101T080000", "2026-01-01 08:00:01")]),
        ({}, [{"serviced": "01/02/2026"} | ROW]),
        ({"sensors": ("[kW] a", "b")}, [{"[kW] a": 1.5, "b": 2.5}]),
        (DAYS, [{"Day": "01/02/2026", "Hour": "08:00:00"} | ROW]),
        (DAYS, [{"Day": "01/02/2026", "Hour": x} | ROW for x in ("08:00:00", None)]),
        (DAYS | {"clock_column": "Time"}, [{"time": "2026-01-01T08:00:00Z"} | ROW]),
    ],
)
def test_a_few_rows_of_csv_read_like_json_whatever_their_shape(names, rows):
    columns = Columns(**{"sensors": tuple(ROW)} | names)
    bodies = json.dumps(rows).encode(), as_csv(list(rows[0]), rows, ",")
    expected, got = (decode_bodies([body], JsonReader(columns)).batch for body in bodies)
    np.testing.assert_array_equal(got.values, expected.values)
    np.testing.assert_array_equal(
        *(to_seconds(batch.meta["time"], columns.date_order) for batch in (got, expected))
    )


@pytest.mark.parametrize(
    "above", ["Channels,a,b,c,d\nSerial,11,12,13,14\n\n{}", "Tags,a,b\n\n{}", "{}s,1,1,bar,C\n"]
)
def test_a_preamble_that_lists_the_sensors_and_a_row_of_units_are_no_records(above):
    rows = "".join(f"2026-01-01 08:00:0{second},1.5,2,3,4\n" for second in range(6))
    body = (above.format("time,a,b,c,d\n") + rows).encode()
    batch = decode_bodies([body], JsonReader(Columns(sensors=tuple(ROW)))).batch
    assert np.diff(to_seconds(batch.meta["time"])).tolist() == [1] * 5
