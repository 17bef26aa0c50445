"""A trained model, and its verdicts on a set of records."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from latentwatch.batch import Batch, Floats, Scalar, validated
from latentwatch.disk import replacing
from latentwatch.errors import LatentwatchError
from latentwatch.formats.timestamps import to_seconds
from latentwatch.model import runtime
from latentwatch.model.attribution import Attribution, SensorShare, blame, gather
from latentwatch.model.graph import Graph
from latentwatch.model.manifest import CHECKSUM_KEY, Manifest, is_sealed
from latentwatch.model.scoring import HistoryContext, Part, Scorer
from latentwatch.model.state import History, Ints

if TYPE_CHECKING:
    import polars as pl

MAX_THRESHOLD = 1e37


@dataclass(frozen=True, slots=True)
class Scores:
    """One entry for each input row, in order. Columns can also be taken as `scores["score"]`.

    A rejected row has no verdict: its score is NaN, and `rejected` says why.
    """

    score: Floats
    reconstruction_error: Floats
    is_anomaly: NDArray[np.bool_]
    threshold: float
    batch: Batch = field(repr=False)
    parts: list[Part] = field(repr=False)
    model: "Model" = field(repr=False)

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self._columns()[column]

    @property
    def rejected(self) -> Mapping[int, str]:
        return self.batch.rejected

    @property
    def missing(self) -> dict[int, list[str]]:
        """The sensors that were estimated from the others, for the rows that lacked any."""
        return self.batch.missing(self.model.sensors)

    def top_sensors(self, rows: Sequence[int] | Ints) -> list[list[SensorShare]]:
        """For each of these rows, the sensors most to blame, largest share first."""
        return self.blame(rows).named(self.model.sensors)

    def flagged_sensors(self) -> dict[int, list[SensorShare]]:
        """`top_sensors` for every flagged row."""
        rows = np.flatnonzero(self.is_anomaly)
        return dict(zip(rows.tolist(), self.top_sensors(rows), strict=True)) if len(rows) else {}

    def with_assets(self, assets: Sequence[Scalar]) -> "Scores":
        return replace(self, batch=replace(self.batch, meta={**self.batch.meta, "asset": assets}))

    def blame(self, rows: Sequence[int] | Ints) -> Attribution:
        rows, model = np.asarray(rows, np.intp), self.model
        values = self.batch.values[rows]
        inputs, jumps = gather(self.parts, rows, self.batch.values)
        return blame(
            values, inputs, jumps, model.scorer.broken(values), model.graph, model.manifest
        )

    def to_polars(self, top_sensor: bool = True) -> "pl.DataFrame":
        """The three columns, null in rejected rows; then `top_sensor`, `missing` and `rejected`."""
        import polars as pl

        def sparse(cells: Mapping[int, str]) -> pl.Series:
            column = pl.repeat(None, len(self), dtype=pl.String, eager=True)
            rows = sorted(cells)
            return column.scatter(rows, [cells[row] for row in rows]) if rows else column

        blamed = {}
        if top_sensor:
            flagged = np.flatnonzero(self.is_anomaly)
            leaders = [
                self.model.sensors[place] for place in self.blame(flagged).places[:, 0].tolist()
            ]
            blamed["top_sensor"] = sparse(dict(zip(flagged.tolist(), leaders, strict=True)))
        return pl.DataFrame(self._columns(), nan_to_null=True).with_columns(
            pl.when(pl.col("score").is_not_null()).then("is_anomaly"),
            **blamed,
            missing=sparse({row: ", ".join(names) for row, names in self.missing.items()}),
            rejected=sparse(self.rejected),
        )

    def _columns(self) -> dict[str, NDArray[Any]]:
        return {
            "score": self.score,
            "reconstruction_error": self.reconstruction_error,
            "is_anomaly": self.is_anomaly,
        }


class Model:
    """One ONNX file, which holds the normalisation, the network, the score and the manifest."""

    def __init__(
        self, content: bytes, device: runtime.DeviceChoice = "auto", source: str = "the model"
    ) -> None:
        runtime.check_device(device)
        try:
            on_cpu = runtime.open_cpu(content)
            metadata = on_cpu.session.get_modelmeta().custom_metadata_map
            self.manifest = Manifest.from_metadata(metadata)
            if not is_sealed(content, metadata.get(CHECKSUM_KEY, "")):
                raise LatentwatchError("it is damaged, for its checksum is wrong; copy it again")
        except (LatentwatchError, UnicodeError) as error:
            raise LatentwatchError(f"cannot load {source}: {error}") from None
        self.content = content
        self.id: str = metadata[CHECKSUM_KEY][:12]
        self.runtime = runtime.move(on_cpu, content, device)
        self.graph = Graph(self.runtime, self.manifest)
        self.scorer = Scorer(self.graph, self.manifest, self.id)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: runtime.DeviceChoice = "auto") -> Self:
        try:
            content = Path(path).read_bytes()
        except OSError as error:
            raise LatentwatchError(
                f"cannot read {path}: {error.strerror}; give a file that `latentwatch train` wrote"
            ) from None
        return cls(content, device, source=str(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(Path(path)) as draft:
            draft.write_bytes(self.content)

    @property
    def sensors(self) -> tuple[str, ...]:
        return self.manifest.sensors

    @property
    def threshold(self) -> float:
        return self.manifest.threshold

    def score(
        self, data: object, threshold: float | None = None, history: History | None = None
    ) -> Scores:
        """Score a pandas or polars frame or a file by column name, or an array by position.

        Rows are taken in order, each after the earlier ones of its asset. To go on where another
        call left off, give both the same `history`.
        """
        from latentwatch.tables import frames  # the service never pays for polars

        threshold = self.threshold if threshold is None else check_threshold(threshold)
        seconds = None
        if isinstance(data, np.ndarray):
            batch = validated(frames.as_matrix(data, self.sensors), {}, self.manifest)
        else:
            table, remembers = frames.as_table(data, self.manifest), self.scorer.has_history
            batch = frames.to_batch(table, self.manifest, ["asset"] if remembers else [])
            seconds = frames.seconds(table, self.manifest) if remembers else None
        return self.score_batch(
            batch, threshold, History() if history is None else history, seconds
        )

    def score_batch(
        self, batch: Batch, threshold: float, history: History | None, seconds: Floats | None = None
    ) -> Scores:
        """With no `history`, each record stands alone. `seconds` overrides the batch's times."""
        context = None
        if history is not None and self.scorer.has_history:
            seconds = self.seconds(batch) if seconds is None else seconds
            context = HistoryContext(history, batch.assets(), seconds)
        score, error, parts = self.scorer.score(batch, context)
        return Scores(score, error, score > threshold, threshold, batch, parts, self)

    def seconds(self, batch: Batch) -> Floats:
        """Each record's time, if it is ISO 8601, Unix time, or written as in the training file."""
        times, order = batch.meta.get("time") or [None] * len(batch), self.manifest.date_order
        seconds = to_seconds(times)
        if np.isnan(seconds).sum() > times.count(None):
            texts = {row: str(times[row]) for row in np.flatnonzero(np.isnan(seconds)).tolist()}
            if dates := {row: x for row, x in texts.items() if order or x[:4].isdigit()}:
                from latentwatch.formats.dates import seconds_of_dates

                seconds[list(dates)] = seconds_of_dates(list(dates.values()), order or "ymd")
        return seconds


def check_threshold(threshold: float) -> float:
    if not 0 <= threshold <= MAX_THRESHOLD:
        raise LatentwatchError(
            f"the threshold must be a number from 0 to {MAX_THRESHOLD:g}, not {threshold}"
        )
    return float(threshold)
