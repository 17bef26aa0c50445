"""A trained model, and the one function that scores for every interface."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from latentwatch import runtime
from latentwatch.batch import Batch, Floats, find_gaps
from latentwatch.disk import replacing
from latentwatch.errors import LatentwatchError
from latentwatch.manifest import CHECKSUM_KEY, Manifest, is_sealed

if TYPE_CHECKING:
    import polars as pl

BROKEN_SCORE = 1e38  # finite in float32, and above every threshold that is allowed
MAX_THRESHOLD = 1e37
BROKEN_SPREADS = 1e15  # further than this from its centre, a reading's square may overflow
TOP_SENSORS = 5

_CPU_VALUES = 65_536  # a part this large stays in the cache
_CUDA_VALUES = 2**23
_THREADED_PARTS = 16


class SensorShare(msgspec.Struct, gc=False):
    name: str
    share: float  # of the reconstruction error
    value: float
    expected: float


@dataclass(frozen=True, slots=True)
class Scores:
    """One entry for each input row, in order. Columns can also be taken as `scores["score"]`.

    A rejected row has no verdict: its score is NaN, and `rejected` says why.
    """

    score: Floats
    reconstruction_error: Floats
    is_anomaly: NDArray[np.bool_]
    threshold: float
    rejected: Mapping[int, str]

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self._columns()[column]

    def to_polars(self) -> "pl.DataFrame":
        """The three columns, null in rejected rows, and the reason under `rejected`."""
        import polars as pl

        table = pl.DataFrame(self._columns(), nan_to_null=True)
        reasons = pl.repeat(None, len(self), dtype=pl.String, eager=True)
        if rows := sorted(self.rejected):
            reasons.scatter(rows, [self.rejected[row] for row in rows])
        judged = pl.when(pl.col("score").is_not_null()).then("is_anomaly")
        return table.with_columns(judged, rejected=reasons)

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

        self._centre = np.array(self.manifest.centre)
        self._scale = np.array(self.manifest.scale)
        reach = np.minimum(BROKEN_SPREADS * self._scale, np.finfo(np.float32).max)
        self._lowest, self._highest = self._centre - reach, self._centre + reach
        on_cuda = self.runtime.device == "cuda"
        self._part = max(1, (_CUDA_VALUES if on_cuda else _CPU_VALUES) // len(self.sensors))
        for rows in (1, 1024):  # warm-up: the first runs allocate, and on CUDA load kernels
            self.errors(np.tile(self._centre, (rows, 1)))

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

    def score(self, data: object, threshold: float | None = None) -> Scores:
        """Score a pandas or polars frame or a file by column name, or an array by position."""
        from latentwatch import tables  # the service never pays for polars

        threshold = self.threshold if threshold is None else check_threshold(threshold)
        if isinstance(data, np.ndarray):
            values = tables.as_matrix(data, self.sensors)
            batch = Batch(values, {}, find_gaps(values, self.sensors))
        else:
            batch = tables.readings(tables.as_table(data), self.sensors)
        return self.score_batch(batch, threshold)

    def score_batch(self, batch: Batch, threshold: float) -> Scores:
        errors = self.errors(batch.values)
        return Scores(errors, errors, errors > threshold, threshold, batch.rejected)

    def errors(self, values: Floats) -> Floats:
        """Each row's reconstruction error: NaN with a gap, `BROKEN_SCORE` with a broken reading."""
        if len(values) <= self._part:
            return self._errors(values)
        parts = [values[start : start + self._part] for start in range(0, len(values), self._part)]
        if len(parts) < _THREADED_PARTS or self.runtime.device == "cuda":
            return np.concatenate(list(map(self._errors, parts)))
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return np.concatenate(list(threads.map(self._errors, parts)))

    def blame(self, values: Floats) -> list[list[SensorShare]]:
        """For each complete row, the sensors with the largest shares of its error."""
        if not len(values):
            return []
        sound = self._sound(values)
        expected = self._centre + self._scale * self._run(
            "reconstruction", self._mend(values, sound)
        )
        residual = np.abs(self._mend(values, sound) - expected) / self._scale
        error = residual if self.manifest.loss == "l1" else residual**2
        broken = ~sound.all(axis=1)
        error[broken] = ~sound[broken]
        shares = error / np.maximum(error.sum(axis=1, keepdims=True), np.finfo(float).tiny)
        top = np.argsort(-shares, axis=1)[:, :TOP_SENSORS]
        names = np.array(self.sensors, object)[top].ravel().tolist()
        columns = [
            np.take_along_axis(x, top, 1).ravel().tolist() for x in (shares, values, expected)
        ]
        flat, width = list(map(SensorShare, names, *columns)), top.shape[1]
        return [flat[start : start + width] for start in range(0, len(flat), width)]

    def _errors(self, values: Floats) -> Floats:
        if not len(values):
            return np.empty(0)
        values = np.ascontiguousarray(values)
        sound = self._sound(values)
        if sound.all():
            return self._run("reconstruction_error", values)
        errors = self._run("reconstruction_error", self._mend(values, sound))
        errors[~sound.all(axis=1)] = BROKEN_SCORE
        errors[np.isnan(values).any(axis=1)] = np.nan
        return errors

    def _sound(self, values: Floats) -> NDArray[np.bool_]:
        sound: NDArray[np.bool_] = (values > self._lowest) & (values < self._highest)
        return sound

    def _mend(self, values: Floats, sound: NDArray[np.bool_]) -> Floats:
        """What NaN and infinity do in the graph differs by device, so they never reach it."""
        return np.where(sound, values, self._centre)

    def _run(self, output: str, values: Floats) -> Floats:
        result: Floats = self.runtime.session.run([output], {"values": values})[0].astype(float)
        return result


def check_threshold(threshold: float) -> float:
    if not 0 <= threshold <= MAX_THRESHOLD:
        raise LatentwatchError(
            f"the threshold must be a number from 0 to {MAX_THRESHOLD:g}, not {threshold}"
        )
    return float(threshold)
