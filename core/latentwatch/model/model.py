"""A trained model: its file, and the stages that score with it."""

import copy
import os
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from msgspec.structs import replace

from latentwatch.batch import Batch, Floats, validated
from latentwatch.disk import replacing
from latentwatch.errors import LatentwatchError
from latentwatch.feeds.feeds import Delivery
from latentwatch.formats.local_time import Times, check_zone
from latentwatch.formats.timestamps import is_newest_first, to_times
from latentwatch.model import runtime
from latentwatch.model.alignment import Aligner
from latentwatch.model.graph import Graph
from latentwatch.model.manifest import CHECKSUM_KEY, Manifest, is_sealed
from latentwatch.model.preprocessing import BUCKETS, Preprocessor
from latentwatch.model.rounding import Rounding
from latentwatch.model.scores import Scores
from latentwatch.model.scoring import Scorer
from latentwatch.state import History, number_assets

MAX_THRESHOLD = 1e37
MAX_ASSETS = 100_000  # in one history
MAX_HISTORY_BYTES = 120 * 2**20
SENSOR_BYTES = 60  # of state, for each asset


class Model:
    """One ONNX file, which holds the normalisation, the network, the score and the manifest.

    Example:
        model = Model.load("pumps.onnx")
        print(model.sensors, model.score("today.csv").is_anomaly)
    """

    def __init__(
        self, content: bytes, device: runtime.DeviceChoice = "auto", source: str = "the model"
    ) -> None:
        runtime.check_device(device)
        try:
            on_cpu = runtime.open_cpu(content)
            metadata = on_cpu.session.get_modelmeta().custom_metadata_map
            self.manifest = Manifest.from_metadata(metadata)
            check_zone(self.manifest.time_zone)
            if not is_sealed(content, metadata.get(CHECKSUM_KEY, "")):
                raise LatentwatchError("it is damaged (its checksum is wrong); copy it again")
        except (LatentwatchError, UnicodeError) as error:
            raise LatentwatchError(f"cannot load {source}: {error}") from None
        self.content, self._trained_zone = content, self.manifest.time_zone
        self.id: str = metadata[CHECKSUM_KEY][:12]
        manifest, prefix = self.manifest, f"{self.id}:"
        warm_up = partial(Graph, manifest=manifest)
        self.runtime, self.graph = runtime.start(on_cpu, content, device, warm_up)
        self.scorer = Scorer(self.graph, manifest, prefix)
        plan, resolution = manifest.conditioning, manifest.resolution
        rounding = Rounding(manifest, resolution, prefix) if resolution else None
        self.preprocessor = Preprocessor(plan, self.sensors, prefix, manifest.context, rounding)
        self.has_history = self.preprocessor.has_history or bool(self.scorer.state)
        sensor_bytes = SENSOR_BYTES + 8 * (BUCKETS + 5) * self.preprocessor.has_history
        asset_bytes = 200 + sensor_bytes * len(self.sensors)
        max_assets = min(MAX_ASSETS, MAX_HISTORY_BYTES // asset_bytes)
        self.aligner = Aligner(manifest, prefix, max_assets, self.has_history)
        self.state = [*self.aligner.state, *self.preprocessor.state, *self.scorer.state]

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

    def with_time_zone(self, zone: str | None) -> Self:
        """The model, reading times with no offset in this zone. None is the zone of training.

        The model's file stays as it is.
        """
        check_zone(zone)
        model = copy.copy(self)
        model.manifest = replace(self.manifest, time_zone=zone or self._trained_zone)
        return model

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

        Each row is judged after the earlier ones of its asset. Partial rows that are merged share
        a score. To go on where another call left off, give both the same `history`.
        """
        from latentwatch.formats import frame  # polars loads only when it is needed
        from latentwatch.tables.series_times import SeriesTimes
        from latentwatch.tables.sources import as_matrix, as_table

        threshold = self.threshold if threshold is None else check_threshold(threshold)
        if isinstance(data, np.ndarray):
            table, batch = None, validated(as_matrix(data, self.sensors), {}, self.manifest)
        else:
            table = as_table(data, self.manifest)
            batch = frame.to_batch(table, self.manifest, [])
        if history is None and not self.relates(batch):
            return self.score_batch(batch, threshold, None)
        history = History() if history is None else history
        if table is None:
            return self.score_batch(batch, threshold, history)
        batch.meta = frame.assets(table, self.manifest)
        return self.score_table(batch, threshold, history, SeriesTimes(self.manifest).read(table))

    def relates(self, batch: Batch) -> bool:
        """Whether one record of a batch can bear on the score of another."""
        return len(batch) > 1 and (self.has_history or not batch.is_complete)

    def score_table(self, batch: Batch, threshold: float, history: History, times: Times) -> Scores:
        """Score a batch that may run newest first."""
        goes_back = (np.diff(times.seconds) < 0).any()
        if not (goes_back and is_newest_first(times.seconds, number_assets(batch.assets()))):
            return self.score_batch(batch, threshold, history, times)
        backward = np.arange(len(batch))[::-1]
        scores = self.score_batch(
            batch.take(backward.tolist()), threshold, history, times.reversed()
        )
        return scores.by_record(backward)

    def score_batch(
        self,
        batch: Batch,
        threshold: float,
        history: History | None,
        times: Times | None = None,
        arrivals: Floats | None = None,
    ) -> Scores:
        """With no `history`, each record stands alone. `times` overrides the batch's."""
        if history is None:
            batch, groups = self.aligner.stand_alone(batch)
            return self.scorer.score(batch, self.preprocessor.prepare(groups), threshold)
        delivery = Delivery(arrivals, preview=True)
        rows, groups = self.aligner.align(batch, times or self.times(batch), history, delivery)
        scores = self.scorer.score(rows.batch, self.preprocessor.prepare(groups), threshold)
        return scores.by_record(rows.row_of)

    def times(self, batch: Batch) -> Times:
        """Each record's own time, or NaN."""
        cells = batch.meta.get("time") or [None] * len(batch)
        return to_times(cells, self.manifest.date_order, self.manifest.time_zone)


def check_threshold(threshold: float) -> float:
    if not 0 <= threshold <= MAX_THRESHOLD:
        raise LatentwatchError(
            f"the threshold must be a number from 0 to {MAX_THRESHOLD:g}, not {threshold}"
        )
    return float(threshold)
