"""Score files of any size, piece by piece."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import polars as pl

from latentwatch.formats import frame
from latentwatch.incidents.backtest import Backtest
from latentwatch.model.model import Model
from latentwatch.model.scores import Scores
from latentwatch.pipeline import Pipeline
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

    def add(self, scores: Scores, rows: range) -> None:
        if scores.rejected:
            reasons = self.first_rejected | {rows[x]: why for x, why in scores.rejected.items()}
            self.first_rejected = dict([min(reasons.items())])
        self.rows += len(scores)
        self.flagged += int(scores.is_anomaly.sum())
        self.rejected += len(scores.rejected)
        self.missing.update(chain.from_iterable(scores.missing.values()))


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
    summary, columns = Summary(), model.manifest
    pipeline = Pipeline(model, threshold, backtest.tracker if backtest else None)

    def score(piece: Piece) -> Piece:
        table = piece.table
        frame.require_columns(table, tags)
        meta = frame.meta_columns(table, columns) | {tag: table[tag] for tag in tags}
        batch = frame.to_batch(table, columns, ["asset"])
        seconds = frame.seconds(table, columns)
        arrivals = backtest.advance_clock(seconds) if backtest else seconds
        scores, incidents = pipeline.run(batch, seconds, arrivals)
        if backtest:
            backtest.incidents += incidents
        results = scores.to_polars()
        carried = {column.name: column for column in meta.values() if column.name not in results}
        summary.add(scores, piece.rows)
        for observe in observers:
            observe(scores, meta)
        return Piece(pl.DataFrame([*carried.values(), *results]), piece.rows)

    with TableWriter(output) as writer:
        for results in in_input_order(map(score, reader.pieces(paths))):
            writer.add(results)
    if len(pipeline.history) >= (most := model.aligner.max_assets):
        log.warning(f"Assets after the first {most:,} were scored without their earlier rows.")
    return summary
