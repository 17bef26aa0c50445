"""A detector's settings. Redis holds them, and every replica follows."""

import secrets
from typing import Any, Self

import msgspec

from latentwatch.errors import LatentwatchError
from latentwatch.incidents.types import Rules
from latentwatch.model.model import Model
from latentwatch_service.config import MODELS_ZONE

FORMAT = 2  # of all a detector's keys


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    revision: str = ""  # random, since a counter would repeat after a failover
    model: str  # the active one
    given: str  # the last one that became active by being given to `serve`
    also_given: list[str] = []  # those given to `serve` since then, while they were active
    previous: str | None = None
    shadow: str | None = None
    partitions: int = 1
    false_alarm_rate: float | None = None  # carries over to the next model
    thresholds: dict[str, float] = {}  # given as numbers, so each belongs to its model
    rules: Rules = Rules()
    time_zone: str | None = None  # overrides the models'

    @classmethod
    def decode(cls, content: bytes) -> Self:
        version = msgspec.json.decode(content)["format"]
        if version > FORMAT:
            raise LatentwatchError(
                f"the detector's keys in Redis have format {version}, and this latentwatch "
                f"reads up to {FORMAT}; upgrade"
            )
        return msgspec.json.decode(content, type=cls)

    @property
    def compared(self) -> str:
        """Names the pair of models whose verdicts are being compared."""
        return f"{self.model} {self.shadow or 'false'}"

    def revised(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, revision=secrets.token_hex(8), **changes)

    def with_threshold(self, threshold: float) -> Self:
        return self.revised(thresholds=self.thresholds | {self.model: threshold})

    def with_rate(self, rate: float) -> Self:
        return self.revised(false_alarm_rate=rate, thresholds={})

    def with_time_zone(self, given: str | None) -> Self:
        """A replica that is given no zone follows the one that is stored."""
        zone = None if given == MODELS_ZONE else given or self.time_zone
        return self if zone == self.time_zone else self.revised(time_zone=zone)

    def with_active(self, model: str) -> Self:
        previous = self.previous if model == self.model else self.model
        shadow = None if model == self.shadow else self.shadow
        return self.revised(model=model, previous=previous, shadow=shadow)

    def with_given(self, model: str) -> Self:
        """A file given to `serve` becomes active, unless this is a restart with a known one."""
        if model == self.given or model in self.also_given:
            return self
        if model == self.model:
            return self.revised(also_given=[*self.also_given, model])
        return self.with_active(model).revised(given=model, also_given=[])

    def resolve(self, model: Model) -> tuple[float, float | None]:
        """A model's threshold, and the false-alarm rate behind it unless it is a number."""
        if model.id in self.thresholds:
            return self.thresholds[model.id], None
        rate = self.false_alarm_rate or model.manifest.false_alarm_rate
        return model.manifest.calibration.threshold(rate), rate
