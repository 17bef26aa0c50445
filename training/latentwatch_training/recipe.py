"""The training options."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from latentwatch.columns import Columns, DateOrder
from latentwatch.errors import LatentwatchError
from latentwatch.formats.local_time import check_zone
from latentwatch.model.manifest import check_rate
from latentwatch.model.runtime import DeviceChoice

MAX_WIDTH = 4096

_NOT_FOR_RETRAINING = {"label_column", "ignore", "start", "until", "exclude", "first"}
_NOT_FOR_RETRAINING |= {"sweep_hidden", "device"}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The options of `train`. Invalid values raise `LatentwatchError`.

    Example:
        recipe = Recipe(asset_column="pump", bottleneck=(2, 4), false_alarm_rate=0.0001)
        model = train("history.csv", **vars(recipe))
    """

    time_column: str | None = None  # found by its name or its content if not given
    clock_column: str | None = None  # the time of day, if later records have it in its own column
    date_order: DateOrder | None = None  # for dates that could be read two ways
    time_zone: str | None = None  # of times with no offset, such as "Europe/Berlin"; or UTC
    asset_column: str | None = None
    label_column: str | None = None  # rows where it is not 0 stay out of training
    tag_columns: Sequence[str] = ()
    ignore: Sequence[str] = ()
    sensors: Sequence[str] = ()  # columns that are sensors, whatever they look like
    context: Sequence[str] = ()  # inputs that explain the others, but are never blamed
    counters: Sequence[str] = ()  # running totals, beyond those that are recognised
    missing_values: Sequence[float] = ()

    start: object = None  # the healthy period, as times like those of the time column
    until: object = None
    exclude: Sequence[object] = ()  # each "FROM..UNTIL", or a pair
    first: int | None = None  # rows of each asset
    trim: bool = True  # whether the `auto` score leaves out what looks like faults
    baseline: str = "auto"  # or "off", or a window such as "4h"
    asset_baseline: int | None = None  # records

    network: Literal["autoencoder", "pca"] = "autoencoder"
    shape: Sequence[int] = ()  # of one record: (length,) or (height, width) makes it convolutional
    bottleneck: Sequence[int] = ()  # the sizes to sweep; by default, coarse and then fine
    hidden: Sequence[int] = ()  # the encoder's widths, or its channels when there is a shape
    sweep_hidden: bool = False
    scaling: Literal["standard", "minmax"] = "standard"
    activation: Literal["silu", "relu", "tanh"] = "silu"
    output_activation: Literal["linear", "sigmoid"] = "linear"
    dropout: float = 0.0
    loss: Literal["l2", "l1"] = "l2"

    holdout: float = 0.3  # the validation block's share of the rows
    steps: int = 2000  # the maximum for each network
    false_alarm_rate: float = 0.001
    score: Literal["auto", "reconstruction"] = "auto"
    seed: int = 0
    device: DeviceChoice = "auto"

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(Recipe).items():
            value = getattr(self, name)
            if get_origin(hint) is Literal and value not in get_args(hint):
                choices = ", ".join(get_args(hint))
                raise LatentwatchError(f"{name} must be one of {choices}, not {value!r}")
            if get_origin(hint) is Sequence:  # accept a single value in place of a list
                items = (value,) if isinstance(value, str | int | float) else value or ()
                object.__setattr__(self, name, tuple(items))
        check_rate(self.false_alarm_rate)
        check_zone(self.time_zone)
        for name in ("bottleneck", "hidden", "shape"):
            limit = math.inf if name == "shape" else MAX_WIDTH
            if not all(1 <= size <= limit for size in getattr(self, name)):
                raise LatentwatchError(f"{name} takes whole numbers from 1 to {MAX_WIDTH}")
        _require(0.05 <= self.holdout <= 0.5, "holdout must be from 0.05 to 0.5")
        _require(0 <= self.dropout < 1, "dropout must be at least 0 and under 1")
        for count in (self.first, self.asset_baseline):
            _require(count is None or count >= 1, "first and asset_baseline must be at least 1")
        _require(
            self.baseline in ("auto", "off") or bool(self.window),
            "baseline must be auto, off, or a time such as 90s, 30m, 4h or 2d",
        )
        _require(
            self.date_order in (None, *get_args(DateOrder)), "date_order must be dmy, mdy or ymd"
        )
        _require(self.steps >= 20, "steps must be at least 20")
        _require(0 <= self.seed < 2**32, "the seed must be from 0 to 4294967295")
        _require(len(self.shape) <= 2, "shape must be LENGTH or HEIGHT,WIDTH")
        _require(
            self.output_activation == "linear" or self.scaling == "minmax",
            "sigmoid outputs only reach from 0 to 1; use them with minmax scaling",
        )
        _require(
            self.network == "autoencoder" or not (self.hidden or self.sweep_hidden),
            "PCA has no hidden layers; leave out hidden and sweep_hidden",
        )

    @property
    def columns(self) -> Columns:
        """The column roles that the options give, before any data is read."""
        return Columns(
            sensors=(),
            asset_column=self.asset_column,
            time_column=self.time_column,
            time_zone=self.time_zone,
            tag_columns=tuple(self.tag_columns),
        )

    def for_retraining(self) -> dict[str, Any]:
        """The options that also apply to later records of the same sensors."""
        kept = {
            name: value for name, value in vars(self).items() if name not in _NOT_FOR_RETRAINING
        }
        plain: dict[str, Any] = msgspec.to_builtins(kept, enc_hook=lambda number: number.item())
        return plain

    @property
    def blends(self) -> bool:
        """Whether the score is more than the reconstruction error. For images it is not."""
        return self.score == "auto" and not self.shape

    @property
    def window(self) -> float | None:
        """The trailing baseline's length in seconds, if one was given."""
        given = re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h|d)", self.baseline)
        return float(given[1]) * _SECONDS[given[2][0]] if given else None

    @property
    def kind(self) -> Literal["dense", "conv", "pca"]:
        if self.network == "pca":
            return "pca"
        return "conv" if self.shape else "dense"

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(self.hidden) or {"dense": (128, 64), "conv": (16, 32), "pca": ()}[self.kind]


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise LatentwatchError(message)
