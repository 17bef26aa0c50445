"""The configuration of one replica."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from latentwatch.errors import LatentwatchError
from latentwatch.formats.local_time import check_zone
from latentwatch.local import is_loopback
from latentwatch.model.runtime import DeviceChoice

MAX_PARTITIONS = 256
MODELS_ZONE = "model"  # as a time zone: that of whichever model is active

_NAME = re.compile(r"[\w.\-]{1,64}")


@dataclass(frozen=True, kw_only=True)
class Config:
    models: Mapping[str, Path]  # by detector
    data_dir: Path
    host: str
    port: int
    device: DeviceChoice
    partitions: int | None  # None: as Redis has it, or else one
    replace_sensors: bool  # whether a model may replace one that has other sensors
    time_zone: str | None  # None: as Redis has it, or else the model's
    max_backlog: int  # records
    output_budget: int | None  # bytes in each output stream; None: sized from Redis's memory
    redis_url: str | None = field(repr=False)
    webhook_url: str | None = field(repr=False)
    webhook_secret: str | None = field(repr=False)
    admin_token: str | None = field(repr=False)
    api_token: str | None = field(repr=False)

    def __post_init__(self) -> None:
        if not (self.api_token or is_loopback(self.host)):
            raise LatentwatchError(
                f"--host {self.host} lets other machines in, so it needs an API token; "
                "set --api-token or LATENTWATCH_API_TOKEN"
            )
        if self.api_token and self.api_token == self.admin_token:
            raise LatentwatchError("the API token would open the admin routes; use two tokens")
        if self.partitions is not None and not 1 <= self.partitions <= MAX_PARTITIONS:
            raise LatentwatchError(f"--partitions must be from 1 to {MAX_PARTITIONS}")
        if self.time_zone != MODELS_ZONE:
            check_zone(self.time_zone)


def name_models(arguments: Sequence[str]) -> dict[str, Path]:
    """Read `[NAME=]MODEL.onnx` arguments."""
    models: dict[str, Path] = {}
    for argument in arguments:
        name, named, rest = argument.partition("=")
        if not named or Path(argument).is_file():
            name, rest = Path(argument).stem, argument
        if not _NAME.fullmatch(name):
            raise LatentwatchError(
                f"{name!r} cannot name a detector: use up to 64 letters, digits, dots, dashes "
                f"and underscores, as in 'pump={rest}'"
            )
        if name in models:
            raise LatentwatchError(f"two detectors are named {name!r}; give one as NAME={rest}")
        models[name] = Path(rest)
    return models
