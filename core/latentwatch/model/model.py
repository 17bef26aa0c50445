"""A trained model: its file, and the stages that score with it."""

import os
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from latentwatch.batch import Batch, Floats, validated
from latentwatch.disk import replacing
from latentwatch.errors import LatentwatchError
from latentwatch.formats.timestamps import to_seconds
from latentwatch.model import runtime
from latentwatch.model.alignment import Aligner
from latentwatch.model.graph import Graph
from latentwatch.model.manifest import CHECKSUM_KEY, Manifest, is_sealed
from latentwatch.model.preprocessing import BUCKETS, Preprocessor
from latentwatch.model.scores import Scores
from latentwatch.model.scoring import Scorer
from latentwatch.model.state import History

MAX_THRESHOLD = 1e37
MAX_ASSETS = 100_000  # in one history
MAX_HISTORY_BYTES = 24 * 2**20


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
            if not is_sealed(content, metadata.get(CHECKSUM_KEY, "")):
                raise LatentwatchError("it is damaged (its checksum is wrong); copy it again")
        except (LatentwatchError, UnicodeError) as error:
            raise LatentwatchError(f"cannot load {source}: {error}") from None
        self.content = content
        self.id: str = metadata[CHECKSUM_KEY][:12]
        manifest, prefix = self.manifest, f"{self.id}:"
        warm_up = partial(Graph, manifest=manifest)
        self.runtime, self.graph = runtime.start(on_cpu, content, device, warm_up)
        self.scorer = Scorer(self.graph, manifest, prefix)
        plan = manifest.conditioning
        self.preprocessor = Preprocessor(plan, self.sensors, prefix, manifest.context)
        self.has_history = bool(self.preprocessor.state or self.scorer.state)
        sensor_bytes = 12 + (8 * (BUCKETS + 5) if self.preprocessor.state else 0)
        asset_bytes = 200 + sensor_bytes * len(self.sensors)
        self.aligner = Aligner(manifest, prefix, min(MAX_ASSETS, MAX_HISTORY_BYTES // asset_bytes))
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
        from latentwatch.tables.sources import as_matrix  # polars loads only when it is needed

        threshold = self.threshold if threshold is None else check_threshold(threshold)
        if isinstance(data, np.ndarray):
            batch, seconds = validated(as_matrix(data, self.sensors), {}, self.manifest), None
        else:
            batch, seconds = self._read_table(data)
        history = History() if history is None else history
        return self.score_batch(batch, threshold, history, seconds)

    def score_batch(
        self, batch: Batch, threshold: float, history: History | None, seconds: Floats | None = None
    ) -> Scores:
        """With no `history`, each record stands alone. `seconds` overrides the batch's times."""
        history = history if self.has_history else None
        if history is not None and seconds is None:
            seconds = self.seconds(batch)
        groups = self.preprocessor.prepare(self.aligner.align(batch, history, seconds))
        return self.scorer.score(batch, groups, threshold)

    def seconds(self, batch: Batch) -> Floats:
        """Each record's own time, or NaN."""
        return to_seconds(batch.meta.get("time") or [None] * len(batch), self.manifest.date_order)

    def _read_table(self, data: object) -> tuple[Batch, Floats | None]:
        from latentwatch.formats import frame
        from latentwatch.tables.sources import as_table

        table = as_table(data, self.manifest)
        if not self.has_history:
            return frame.to_batch(table, self.manifest, []), None
        return frame.to_batch(table, self.manifest, ["asset"]), frame.seconds(table, self.manifest)


def check_threshold(threshold: float) -> float:
    if not 0 <= threshold <= MAX_THRESHOLD:
        raise LatentwatchError(
            f"the threshold must be a number from 0 to {MAX_THRESHOLD:g}, not {threshold}"
        )
    return float(threshold)
