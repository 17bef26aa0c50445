"""What a model file says about itself. It is stored as JSON in the ONNX metadata."""

import hashlib
from collections.abc import Mapping
from typing import Literal, Self

import msgspec
import numpy as np

from latentwatch.errors import LatentwatchError

FORMAT = 1
MANIFEST_KEY = "latentwatch.manifest"
CHECKSUM_KEY = "latentwatch.sha256"
BLANK_CHECKSUM = "-" * 64
LOWEST_RATE, HIGHEST_RATE = 1e-6, 0.5


class Columns(msgspec.Struct, frozen=True, kw_only=True):
    """The names under which a record or a table holds what the model reads."""

    sensors: tuple[str, ...]
    asset_column: str | None = None
    time_column: str | None = None
    tag_columns: tuple[str, ...] = ()

    @property
    def meta(self) -> dict[str, tuple[str, ...]]:
        """Each thing that travels beside the readings, with the names it may have, best first."""
        aliases = {"asset": self.asset_column, "time": self.time_column, "id": None}
        aliases.update(dict.fromkeys(self.tag_columns))
        return {
            key: (key,) if alias in (None, key) else (str(alias), key)
            for key, alias in aliases.items()
        }


class SweepPoint(msgspec.Struct, frozen=True, omit_defaults=True):
    """How well one size tells the validation block from each faulty block."""

    bottleneck: int
    auc: float  # every column permuted
    one_column_auc: float  # one column permuted in each row
    labelled_auc: float | None = None  # the rows that the label column marks


class Calibration(msgspec.Struct, frozen=True):
    """The threshold for each false-alarm rate, read off held-out scores."""

    rates: tuple[float, ...]  # ascending
    thresholds: tuple[float, ...]

    def threshold(self, rate: float) -> float:
        check_rate(rate)
        return float(np.interp(np.log(rate), np.log(self.rates), self.thresholds))


class Manifest(Columns, frozen=True, kw_only=True):
    format: int = FORMAT
    centre: tuple[float, ...]
    scale: tuple[float, ...]
    network: Literal["dense", "conv", "pca"]
    bottleneck: int
    hidden: tuple[int, ...]
    loss: Literal["l2", "l1"]
    score_kind: Literal["reconstruction"]
    threshold: float
    false_alarm_rate: float
    calibration: Calibration
    sweep: tuple[SweepPoint, ...]
    calibration_rows: int
    validation_rows: int
    seed: int

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self:
        if MANIFEST_KEY not in metadata:
            raise LatentwatchError("it is an ONNX file, but not one that `latentwatch train` wrote")
        try:
            version = msgspec.json.decode(metadata[MANIFEST_KEY], type=_Versioned).format
            if version > FORMAT:
                raise LatentwatchError(
                    f"it has format {version} and this latentwatch reads up to {FORMAT}; upgrade"
                )
            return msgspec.json.decode(metadata[MANIFEST_KEY], type=cls)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise LatentwatchError(f"its manifest is damaged ({error}); copy it again") from None


class _Versioned(msgspec.Struct):
    format: int


def check_rate(rate: float) -> None:
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise LatentwatchError(
            f"the false-alarm rate must be from {LOWEST_RATE:f} to {HIGHEST_RATE}, not {rate}; "
            "0.001 means one normal record in a thousand"
        )


def seal(content: bytes) -> bytes:
    """Write the checksum of a model file over the blank that it holds for it."""
    return content.replace(BLANK_CHECKSUM.encode(), hashlib.sha256(content).hexdigest().encode())


def is_sealed(content: bytes, checksum: str) -> bool:
    if len(checksum) != len(BLANK_CHECKSUM):
        return False
    blank = content.replace(checksum.encode(), BLANK_CHECKSUM.encode())
    return hashlib.sha256(blank).hexdigest() == checksum
