"""Score files of any size, piece by piece."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from latentwatch.batch import Batch, Floats, Ints
from latentwatch.errors import listing
from latentwatch.feeds.aligned import Aligned
from latentwatch.feeds.feeds import Delivery
from latentwatch.formats import frame
from latentwatch.formats.local_time import Times
from latentwatch.incidents.backtest import Backtest
from latentwatch.model.model import Model
from latentwatch.model.scores import Scores
from latentwatch.pipeline import Pipeline, Verdicts
from latentwatch.tables.order import Piece, in_input_order
from latentwatch.tables.reader import Reader
from latentwatch.tables.writer import TableWriter

log = logging.getLogger("latentwatch")

Observer = Callable[[Scores, dict[str, pl.Series]], None]  # gets each piece, with its meta columns


@dataclass
class Summary:
    rows: int = 0
    flagged: int = 0
    rejected: int = 0
    first_rejected: dict[int, str] = field(default_factory=dict)
    missing: Counter[str] = field(default_factory=Counter)  # by sensor

    def add(self, results: pl.DataFrame, rows: range) -> None:
        if len(rejected := results["rejected"].is_not_null().arg_true()):
            first = min(rejected[0], rejected[-1], key=rows.__getitem__)
            reasons = self.first_rejected | {rows[first]: results["rejected"][first]}
            self.first_rejected = dict([min(reasons.items())])
        self.rows += len(results)
        self.flagged += int(results["is_anomaly"].sum())
        self.rejected += len(rejected)


@dataclass
class _Scored:
    """A piece's results. Those of the records that still wait are previews."""

    rows: range
    carried: list[pl.Series]
    results: pl.DataFrame
    waiting: dict[str, Ints]  # by the name of their row's first record

    def settle(self, later: Verdicts) -> None:
        """Replace the previews of the rows that a later run has ended or added to."""
        found = {
            at: self.waiting[x.id] for at, x in later.rows.origins.items() if x.id in self.waiting
        }
        if found:
            sources = np.arange(len(self.results))
            for at, records in enumerate(found.values(), len(sources)):
                sources[records] = at
            finals = later.scores.by_record(np.array(list(found))).to_polars()
            self.results = pl.concat([self.results, finals])[sources]


def score_files(
    model: Model,
    reader: Reader,
    paths: Sequence[Path],
    output: Path,
    threshold: float,
    tags: Sequence[str],
    backtest: Backtest | None,
    observers: Sequence[Observer],
) -> Summary:
    summary, counts, rounded, columns = Summary(), Counter[str](), Counter[str](), model.manifest
    pipeline = Pipeline(model, threshold, None)
    if backtest:
        pipeline.tracker, pipeline.arrivals_of = backtest.tracker, backtest.advance_clock

    def run(batch: Batch, seconds: Floats, delivery: Delivery) -> Verdicts:
        verdicts = pipeline.run(batch, Times(seconds), delivery)
        counts.update(verdicts.rows.counts)
        rounded.update(verdicts.rounded)
        if backtest:
            backtest.incidents += verdicts.incidents
        return verdicts

    def score(piece: Piece, before: _Scored | None) -> _Scored:
        def describe(record: int, _: bool) -> tuple[str, None]:
            return str(piece.rows[record]), None

        table = piece.table
        frame.require_columns(table, tags)
        meta = frame.meta_columns(table, columns) | {tag: table[tag] for tag in tags}
        batch, seconds = frame.to_batch(table, columns, ["asset"]), frame.seconds(table, columns)
        verdicts = run(batch, seconds, Delivery(describe=describe, preview=True))
        if before:
            before.settle(verdicts)
        scores = verdicts.scores.by_record(verdicts.rows.row_of)
        summary.missing.update(chain.from_iterable(scores.missing.values()))
        for observe in observers:
            observe(scores, meta)
        results = scores.to_polars()
        carried = {column.name: column for column in meta.values() if column.name not in results}
        return _Scored(piece.rows, list(carried.values()), results, _waiting(verdicts.rows, piece))

    def finished(scored: _Scored) -> Piece:
        summary.add(scored.results, scored.rows)
        return Piece(pl.DataFrame([*scored.carried, *scored.results]), scored.rows)

    def results() -> Iterator[Piece]:
        """Each piece is held until the next has been scored, since a row may span both."""
        latest = None
        for piece in reader.pieces(paths):
            before, latest = latest, score(piece, latest)
            if before:
                yield finished(before)
        if latest:
            empty = Batch(np.empty((0, len(model.sensors))), {"asset": []})
            latest.settle(run(empty, np.empty(0), Delivery(now=np.inf)))
            yield finished(latest)

    with TableWriter(output) as writer:
        for table in in_input_order(results()):
            writer.add(table)
    if len(pipeline.history) >= (most := model.aligner.max_assets):
        log.warning(f"Assets after the first {most:,} were scored without their earlier rows.")
    if counts["repeats"]:
        log.warning(f"{counts['repeats']:,} rows repeat a recent one, and count only once.")
    if counts["late"]:
        log.warning(f"{counts['late']:,} rows are out of time order, and were judged on their own.")
    if rounded:
        log.warning(
            "These have fewer digits than in training, so small faults in them may pass: %s.",
            listing(list(rounded)),
        )
    return summary


def _waiting(aligned: Aligned, piece: Piece) -> dict[str, Ints]:
    if aligned.row_of is None or aligned.sources is None:
        return {}
    previewed = np.flatnonzero(aligned.is_echo[aligned.row_of])
    previewed = previewed[np.argsort(aligned.row_of[previewed], kind="stable")]
    rows, starts = np.unique(aligned.row_of[previewed], return_index=True)
    return {
        aligned.origins[row].id
        if row in aligned.origins
        else str(piece.rows[aligned.sources[row]]): records
        for row, records in zip(rows.tolist(), np.split(previewed, starts)[1:], strict=True)
    }
