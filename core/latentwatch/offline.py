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

    def add(self, scores: Scores) -> None:
        if scores.rejected and not self.rejected:
            first = min(scores.rejected)
            self.first_rejected = {self.rows + first: scores.rejected[first]}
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
    with TableWriter(output) as writer:
        for piece in reader.pieces(paths):
            frame.require_columns(piece, tags)
            meta = frame.meta_columns(piece, columns) | {tag: piece[tag] for tag in tags}
            batch = frame.to_batch(piece, columns, ["asset"])
            seconds = frame.seconds(piece, columns)
            arrivals = backtest.advance_clock(seconds) if backtest else seconds
            scores, incidents = pipeline.run(batch, seconds, arrivals)
            if backtest:
                backtest.incidents += incidents
            results = scores.to_polars()
            carried = {
                column.name: column for column in meta.values() if column.name not in results
            }
            writer.add(pl.DataFrame([*carried.values(), *results]))
            summary.add(scores)
            for observe in observers:
                observe(scores, meta)
    if len(pipeline.history) >= (most := model.aligner.max_assets):
        log.warning(f"Assets after the first {most:,} were scored without their earlier rows.")
    return summary
