import gzip
import json
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from latentwatch import LatentwatchError
from latentwatch.columns import Columns
from latentwatch.formats.frame import readings, seconds
from latentwatch.tables import text
from latentwatch.tables.reader import Reader
from latentwatch.tables.roles import profile_table

TIMES = [datetime(2026, 3, 12, 22) + timedelta(hours=hour) for hour in range(40)]
CLEAN = pl.DataFrame(
    {"time": TIMES, "débit": np.arange(40) * 100.25, "°C": np.arange(40) % 7 - 0.5}
)
CSV = CLEAN.write_csv(datetime_format="%F %T")
HEADER, BODY = CSV.split("\n", 1)


def dated(form):
    return CLEAN.write_csv(datetime_format=form)


VARIANTS = {
    "semicolons and decimal commas": CLEAN.write_csv(separator=";", decimal_comma=True),
    "quoted decimal commas": CLEAN.write_csv(decimal_comma=True),
    "tabs": CSV.replace(",", "\t"),
    "bars and stray spaces": CSV.replace(",", " | "),
    "aligned with spaces": dated("%FT%T").replace(",", "   "),
    "thousands": HEADER.replace(",", ";") + "".join(f"\n{t};{a:,};{b}" for t, a, b in CLEAN.rows()),
    "byte-order mark": CSV.encode("utf-8-sig"),
    "Latin-1": CSV.encode("latin-1"),
    "UTF-16": CSV.encode("utf-16"),
    "decomposed accents": CSV.replace("é", "e\u0301"),
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "titles": f"sep=,\nPlant 7, exported,2026-04-01\n\n{CSV}",
    "units": f"{HEADER}\n,l/s,deg\n{BODY}",
    "empty rows": CSV.replace("\n", "\n\n", 3) + ",,\n\n",
    "trailing separators": CSV.replace("\n", ",\n"),
    "day first": dated("%d/%m/%Y %H:%M"),
    "month first": dated("%m/%d/%Y %I:%M:%S %p"),
    "month names": dated("%d-%b-%y %H:%M"),
    "offsets": CLEAN.with_columns(pl.col("time") + timedelta(hours=2)).write_csv(
        datetime_format="%FT%T+02:00"
    ),
    "date and time apart": "date," + dated("%d.%m.%Y,%T").replace('"', ""),
    "gzip": gzip.compress(CSV.encode()),
    "JSON Lines": CLEAN.write_ndjson(),
    "long": CLEAN.unpivot(index="time", variable_name="tag").write_csv(),
}


def read(tmp_path, content, reader=None):
    (tmp_path / "data").write_bytes(content if isinstance(content, bytes) else content.encode())
    return (reader or Reader()).read([tmp_path / "data"])


def assert_clean(table):
    columns = profile_table(table).columns
    assert columns.sensors == ("débit", "°C")
    assert np.array_equal(readings(table, columns.sensors), CLEAN.drop("time").to_numpy())
    assert np.array_equal(seconds(table, columns), CLEAN["time"].dt.epoch("s"))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, variant):
    assert_clean(read(tmp_path, VARIANTS[variant]))


def test_a_workbook_and_several_files_at_once_do_too(tmp_path):
    CLEAN[:25].write_excel(tmp_path / "1.xlsx", position="B3")
    assert_clean(
        pl.concat([Reader().read([tmp_path / "1.xlsx"]).select(CLEAN.columns), CLEAN[25:]])
    )
    CLEAN[:25].write_parquet(tmp_path / "a.parquet")
    CLEAN[25:].write_csv(tmp_path / "b.csv")
    assert_clean(Reader().read([tmp_path / "a.parquet", tmp_path / "b.csv"]))


def test_a_file_with_no_header_keeps_its_first_row(tmp_path):
    assert_frame_equal(
        read(tmp_path, BODY).rename(
            dict(zip(["column_1", "column_2", "column_3"], CLEAN.columns, strict=True))
        ),
        CLEAN,
    )


def test_a_models_names_are_matched_whatever_their_case(tmp_path):
    assert_clean(read(tmp_path, CSV.upper(), Reader(Columns(sensors=("débit", "°C")))))


def test_all_that_is_passed_over_is_counted(tmp_path):
    reader = Reader()
    table = read(
        tmp_path,
        "Title\n"
        + CSV.replace("100.25", "Bad").replace("200.5", "?")
        + "\n2026-13-45,1,2,3\nTotal,5,6\n",
        reader,
    )
    assert table["débit"].is_nan().sum() == 2
    assert reader.notices.unread_cells == {"débit": 2, "time": 1}
    assert sorted(reader.notices.passed_over.values()) == [1, 1, 1, 1]


def test_pieces_of_any_size_give_the_same_table_and_late_dates_settle_the_order(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(text, "PIECE", 30)
    assert_clean(read(tmp_path, dated("%m/%d/%Y %H:%M")))


def test_day_and_month_are_never_swapped_silently(tmp_path, caplog):
    def days(*dates):
        return "time,a\n" + "".join(f"{date} {hour}:00,1.5\n" for date in dates for hour in (1, 2))

    with pytest.raises(LatentwatchError, match="--date-order"):
        read(tmp_path, days("03/04/2026"))
    assert read(tmp_path, days("03/04/2026"), Reader(date_order="mdy"))["time"][0].month == 3
    assert read(tmp_path, days("03/04/2026", "04/04/2026"))["time"][0].month == 4
    assert "Read the dates as day, month, year" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tb\n1,234\t2\n5,678\t3\n", "decimal comma or a thousands"),
        ("a,b\n1,5,2,5\n1,6,2,6\n", "has 4 fields"),
        ("a,a\n1,2\n", "two columns named 'a'"),
        (bytes(range(256)) * 9, "not text"),
        (gzip.compress(CSV.encode())[:-30], "cannot read"),
        (b"PK\x03\x04junk", "not a workbook"),
        (HEADER, "no rows"),
    ],
)
def test_what_is_ambiguous_or_damaged_gets_a_message(tmp_path, content, message):
    with pytest.raises(LatentwatchError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "extra",
    [
        {"asset": ["10-20-11", "30-40-13"] * 20},
        {"serviced": ["2026-01-01"] * 35 + ["never"] * 5},
        {"firmware": ["1.2.3"] * 40, "runtime": ["03:30"] * 40},
        {"mode": ["auto;remote|local"] * 40},
        {"name": ["a", "b"] * 20, "value": ["x"] * 40},
    ],
)
def test_other_columns_are_left_as_they_are(tmp_path, extra):
    table = CLEAN.hstack(pl.DataFrame(extra))
    assert_frame_equal(read(tmp_path, table.write_csv()), table)


def test_no_row_is_taken_for_a_title_and_a_late_sensor_keeps_its_decimal_comma(tmp_path):
    table = read(tmp_path, "a;b;c;d\n1,5;2;3;\nERR;2;3;\n" + "1,5;2;3;\n" * 400 + "1,5;2;3;4,25\n")
    assert (len(table), readings(table, ["d"])[-1, 0]) == (403, 4.25)


@pytest.mark.parametrize("header", ["a,b", "aa,b"])
def test_a_long_file_is_not_cut_inside_a_character(tmp_path, header):
    assert read(tmp_path, f"{header}\n" + "1.5,正常\n" * 120_000)["b"][-1] == "正常"


def test_tags_polled_at_their_own_instants_meet_in_one_row(tmp_path):
    rows = [
        f"{second + lag},{tag},{second}"
        for second in range(50)
        for tag, lag in (("a", 0.1), ("b", 0.3))
    ]
    table = read(tmp_path, "\n".join(["time,tag,value", *rows]))
    assert table.rows() == [(second + 0.1, second, second) for second in range(50)]


def test_real_logger_files_are_read_as_expected(public_data):
    for expected in json.loads((public_data / "logs" / "expected.json").read_text()):
        table = Reader().read([public_data / "logs" / expected["file"]])
        found = profile_table(table)
        if "tags" in expected:
            assert set(table.columns[1:]) == set(expected["tags"])
            continue
        assert found.rows == expected["rows"]
        got = {name: [s.count, s.min, s.max] for name, s in found.sensors.items()}
        assert got == {name.strip(): list(s.values()) for name, s in expected["sensors"].items()}
        times = table[found.columns.time_column]
        assert expected.get("time_first_last") in (None, [str(times[0]), str(times[-1])])
