"""Score files of any size, piece by piece."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import polars as pl

from latentwatch.model.model import Model, Scores
from latentwatch.model.state import History
from latentwatch.tables.frames import meta_columns, require_columns
from latentwatch.tables.reader import Reader
from latentwatch.tables.writer import TableWriter

Watcher = Callable[[Scores, dict[str, pl.Series]], None]  # hears each piece, with its meta columns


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
    threshold: float | None,
    tags: Sequence[str],
    watchers: Sequence[Watcher],
) -> Summary:
    summary, history = Summary(), History()
    with TableWriter(output) as writer:
        for piece in reader.pieces(paths):
            require_columns(piece, tags)
            meta = meta_columns(piece, model.manifest) | {tag: piece[tag] for tag in tags}
            scores = model.score(piece, threshold, history)
            results = scores.to_polars()
            carried = {
                column.name: column for column in meta.values() if column.name not in results
            }
            writer.add(pl.DataFrame([*carried.values(), *results]))
            summary.add(scores)
            for watcher in watchers:
                watcher(scores, meta)
    return summary
