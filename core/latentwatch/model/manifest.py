"""The model's manifest, which is stored as JSON in the ONNX metadata."""

import hashlib
from collections.abc import Mapping
from typing import Any, Literal, Self

import msgspec
import numpy as np

from latentwatch.columns import Columns
from latentwatch.errors import LatentwatchError
from latentwatch.feeds.types import Rate

FORMAT = 2  # it added `scoring`, `time_zone` and `intervals`; format 1 has their defaults
MANIFEST_KEY = "latentwatch.manifest"
CHECKSUM_KEY = "latentwatch.sha256"
BLANK_CHECKSUM = "-" * 64
LOWEST_RATE, HIGHEST_RATE = 1e-6, 0.5
SAMPLED_EVERY = 7  # periods between looks at the sensors; a prime, so few cycles keep step with it


class SweepPoint(msgspec.Struct, frozen=True, omit_defaults=True):
    """The AUCs of one bottleneck size: validation rows against each kind of fault."""

    bottleneck: int
    auc: float  # every column permuted
    one_column_auc: float  # one column permuted in each row
    labelled_auc: float | None = None  # the rows that the label column marks


class Calibration(msgspec.Struct, frozen=True):
    """The threshold for each false-alarm rate, read off held-out scores."""

    rates: tuple[float, ...]  # ascending
    thresholds: tuple[float, ...]
    independent_samples: float  # the effective sample size of the held-out scores

    def threshold(self, rate: float) -> float:
        check_rate(rate)
        return float(np.interp(np.log(rate), np.log(self.rates), self.thresholds))


class AssetBaseline(msgspec.Struct, frozen=True):
    """Each asset is centred on the mean of its first records. All tuples are by sensor."""

    records: int
    level: tuple[float, ...]  # of the whole fleet
    reach: tuple[float, ...]  # readings are clipped to this distance from `level`
    shrink: tuple[float, ...]  # scales deviations from `level` until there is a baseline


class Drift(msgspec.Struct, frozen=True):
    """Detrending: subtract a trailing median along the directions in which sensors drift."""

    sensors: tuple[str, ...]
    bucket: int  # records; the baseline is the median of the last few buckets' means
    seconds: float | None  # the whole window; a longer gap starts the baseline afresh
    level: tuple[float, ...]
    spread: tuple[float, ...]
    directions: tuple[tuple[float, ...], ...]  # orthonormal, in units of `spread`
    shrink: tuple[float, ...]  # by direction: scales deviations until there is a baseline
    weight: float = 1.0  # scales deviations from the baseline


class Conditioning(msgspec.Struct, frozen=True, kw_only=True):
    """The preprocessing that depends on an asset's earlier records."""

    counters: tuple[str, ...] = ()
    asset_baseline: AssetBaseline | None = None
    drift: Drift | None = None
    fleet: bool = False  # trained on several assets, so a record that names none has no history
    period: float | None = None  # the median interval between an asset's records, in seconds
    max_gap: float | None = None  # seconds; after a longer silence, the last records are stale
    intervals: tuple[float, float] | None = None  # the range that held 98% of them

    @property
    def rate(self) -> Rate:
        if self.period and self.max_gap:
            return Rate.of(self.period, self.max_gap, self.intervals)
        return Rate()


class Term(msgspec.Struct, frozen=True):
    """How one term counts. Its level is 2 at `median`, and rises by 1 with each `unit`."""

    median: float
    unit: float
    power: float


class Mix(msgspec.Struct, frozen=True):
    """A score: `factor` times the product of its terms' levels, each raised to its power."""

    terms: dict[str, Term]
    factor: float
    knee: float = 1.0
    steepness: float = 1.0  # a score's ratio to the knee is raised to this, if it is above it


Mixes = tuple[Mix, ...]  # the highest counts


class Dynamics(msgspec.Struct, frozen=True):
    """How the sensors moved in training. All are by sensor, in scaled units."""

    spike: tuple[float, ...]  # the furthest that a reading lay from the median of three
    step: tuple[float, ...]  # the mean change from row to row; 0 if the sensor mostly stood still
    jump: tuple[float, ...]  # the usual distance from the median of the three readings before
    low: tuple[float, ...]  # readings are clipped to this range before they are averaged
    high: tuple[float, ...]


class Series(msgspec.Struct, frozen=True):
    """The part of the `auto` score that needs an asset's recent past."""

    dynamics: Dynamics
    shift_limit: tuple[float, ...]  # by sensor: the largest lasting deviation that was normal
    roughness_range: tuple[tuple[float, ...], tuple[float, ...]]  # of its logarithm, by sensor
    usual_breadth: tuple[float, ...]  # of the trend and of the forecast
    steady: Mixes  # for a row that follows the last few at the model's rate
    sparse: Mixes  # for one whose earlier rows are further apart


class Scoring(msgspec.Struct, frozen=True):
    """The `auto` score."""

    alone: Mixes  # for a row with no history
    series: Series | None  # None: the training rows had no order


class Resolution(msgspec.Struct, frozen=True):
    """How to tell that readings have fewer digits than in training. The tuples are by place."""

    places: tuple[int, ...]  # among the model's sensors
    step: tuple[float, ...]  # the finest decimal step that would disturb the score
    largest: tuple[float, ...]  # magnitude in training
    surprise: tuple[float, ...]  # -log10 of the chance that a reading is a multiple of `step`
    usual_surprise: float  # the most that a row of fine readings adds up to


class Blend(msgspec.Struct, frozen=True):
    """The weights of the `auto` score of format 1. A weight of zero leaves a term out."""

    reconstruction: float
    hotelling: float
    nearest: float
    jump: float
    persistence: float  # of the median of the asset's last scores
    jump_scale: tuple[float, ...]  # by sensor


class Manifest(Columns, frozen=True, kw_only=True):
    format: int = FORMAT
    centre: tuple[float, ...]
    scale: tuple[float, ...]
    network: Literal["dense", "conv", "pca"]
    bottleneck: int
    hidden: tuple[int, ...]
    loss: Literal["l2", "l1"]
    score_kind: Literal["auto", "reconstruction"]
    conditioning: Conditioning
    scoring: Scoring | None = None  # with neither this nor `blend`, the reconstruction error
    blend: Blend | None = None
    resolution: Resolution | None = None
    context: dict[str, tuple[float, float]]  # inputs that are never blamed, with their ranges
    residual_scale: tuple[float, ...]  # each sensor's usual residual, in scaled units
    usual_range: tuple[tuple[float, float], ...]  # that held 99% of each input in training
    stuck_looks: tuple[int, ...]  # consecutive equal samples that mean "stuck"; 0: never
    whitening: bytes  # float32 (sensors, sensors), from scaled units; empty for images
    threshold: float
    false_alarm_rate: float
    calibration: Calibration
    median_score: float
    recipe: dict[str, Any]  # the options to retrain with
    sweep: tuple[SweepPoint, ...]
    calibration_rows: int
    validation_rows: int
    seed: int

    @property
    def period(self) -> float | None:
        return self.conditioning.period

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
    """Replace the placeholder in a model file with the file's checksum."""
    return content.replace(BLANK_CHECKSUM.encode(), hashlib.sha256(content).hexdigest().encode())


def is_sealed(content: bytes, checksum: str) -> bool:
    if len(checksum) != len(BLANK_CHECKSUM):
        return False
    blank = content.replace(checksum.encode(), BLANK_CHECKSUM.encode())
    return hashlib.sha256(blank).hexdigest() == checksum
