import io

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from latentwatch.formats.arrow import read_arrow
from latentwatch.formats.series import as_scalars, as_text
from latentwatch.tables.sources import as_table
from tests.records import HEALTHY

NEW_YEAR = 1_767_225_600


@pytest.mark.parametrize(
    ("zone", "shown"),
    [
        ("+05:30", "2026-01-01T00:00:00+00:00"),
        ("Mars/Olympus", "2026-01-01T00:00:00+00:00"),
        ("Asia/Kolkata", "2026-01-01T05:30:00+05:30"),
    ],
)
def test_times_in_any_zone_are_read_as_the_same_moment(zone, shown, model, tmp_path):
    kind = pa.timestamp("ms", zone)
    table = pa.Table.from_pylist([HEALTHY]).append_column("time", pa.array([NEW_YEAR * 1000], kind))
    nested = pa.array([[{"at": 0}]], pa.list_(pa.struct({"at": kind})))
    pq.write_table(table.append_column("repairs", nested), tmp_path / "plant.parquet")
    with pa.ipc.new_stream(body := io.BytesIO(), table.schema) as stream:
        stream.write_table(table)

    from_file = as_table(tmp_path / "plant.parquet")
    assert as_scalars(from_file["time"]) == [shown]
    assert "1970" in as_text(from_file["repairs"])[0]
    assert read_arrow(body.getvalue(), model.manifest).meta["time"] == [shown]
    assert as_scalars(as_table(pl.from_arrow(table))["time"]) == [shown]
    assert model.times(read_arrow(body.getvalue(), model.manifest)).seconds == [NEW_YEAR]
    assert len(model.score(table.to_pandas() if zone == "+05:30" else from_file)) == 1
