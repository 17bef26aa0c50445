import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from latentwatch.incidents.backtest import Backtest
from latentwatch.incidents.tracker import Tracker
from latentwatch.incidents.types import Rules
from latentwatch.offline import score_files
from latentwatch.simulator import example_faults, simulate
from latentwatch.tables import files
from latentwatch.tables.reader import Reader
from latentwatch_training import Recipe
from latentwatch_training.data.rows import select_rows

SORTED = simulate(600, faults=example_faults(600), seed=2).with_row_index("id")
THIRDS = list(SORTED.iter_slices(800))
ARRANGEMENTS = {
    "one file": [SORTED.reverse()],
    "a block for each asset": [SORTED.sort("asset", "time", descending=[False, True])],
    "each file": [third.reverse() for third in THIRDS],
    "all files": [third.reverse() for third in reversed(THIRDS)],
    "the middle file": [THIRDS[0], THIRDS[1].reverse(), THIRDS[2]],
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(files, "PIECE_CELLS", 3000)


def written(tables, folder):
    folder.mkdir()
    for number, table in enumerate(tables):
        table.write_parquet(folder / f"{number}.parquet")
    return folder


def scored(model, tables, folder):
    backtest, output = (
        Backtest(Tracker(model, model.threshold, Rules())),
        folder.with_suffix(".csv"),
    )
    reader, paths = Reader(model.manifest), [written(tables, folder)]
    summary = score_files(model, reader, paths, output, model.threshold, [], backtest, [])
    return pl.read_csv(output), backtest.finish()[0].sort(pl.all()), summary


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_files_score_as_if_sorted_and_keep_their_order(arrangement, model, tmp_path):
    tables = ARRANGEMENTS[arrangement]
    expected, expected_incidents, _ = scored(model, [SORTED], tmp_path / "sorted")
    scores, incidents, _ = scored(model, tables, tmp_path / "given")
    assert_frame_equal(scores, expected[pl.concat(tables)["id"]])
    assert len(incidents)
    assert_frame_equal(incidents, expected_incidents)


def test_the_first_rejected_row_is_counted_in_the_file(model, tmp_path):
    blank = pl.when(~pl.row_index().is_in([5, 2000])).then(pl.col(model.sensors))
    table = SORTED.reverse().with_columns(blank)
    assert list(scored(model, [table], tmp_path / "given")[2].first_rejected) == [5]


def test_late_rows_and_restarts_keep_their_order(model, tmp_path):
    late = SORTED[[*range(100), *range(120, 300), *range(119, 99, -1)]]
    restarts = pl.concat([SORTED[40:60], SORTED[20:40], SORTED[:20]])
    for number, table in enumerate([late, restarts]):
        pieces = Reader(model.manifest).pieces([written([table], tmp_path / str(number))])
        assert pl.concat(piece.table for piece in pieces).equals(table)


def test_a_frame_scores_as_if_sorted(model):
    expected, scores = model.score(SORTED), model.score(SORTED.reverse())
    assert scores.to_polars().reverse().equals(expected.to_polars())


def test_training_takes_the_rows_oldest_first():
    one = SORTED.filter(asset="pump-1")
    assert np.array_equal(*(select_rows(x, Recipe()).values for x in (one, one.reverse())))


@pytest.mark.parametrize("as_file", [False, True])
def test_the_client_sends_oldest_first_and_counts_as_the_input(as_file, service, model, tmp_path):
    blank = pl.when(pl.col("id") != len(SORTED) - 8).then(pl.col(model.sensors))
    table = SORTED.reverse().with_columns(blank)
    table[2000, "flow"] = None
    sent = service.client.send(written([table], tmp_path / "given") if as_file else table)
    assert (list(sent.rejected), sent.missing) == ([7], {2000: ["flow"]})
    service.drained()
    flagged = table.filter(model.score(table).is_anomaly)["id"].sort().to_list()
    assert [event["id"] for event in service.client.events()] == flagged


def test_a_table_in_a_request_scores_as_if_sorted(service):
    forward, backward = (
        service.post("/v1/score", table.write_csv()).json()["score"]
        for table in (SORTED, SORTED.reverse())
    )
    assert forward == backward[::-1]
