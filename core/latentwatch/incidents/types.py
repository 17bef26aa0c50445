"""The incident rules, the state of an incident in progress, and its entries."""

import hashlib
from typing import Annotated, Literal

import msgspec

from latentwatch.batch import Scalar
from latentwatch.errors import LatentwatchError
from latentwatch.feeds.types import FAR
from latentwatch.model.attribution import SensorShare

Kind = Literal["anomaly", "silent", "missing", "stuck"]
Track = Kind | Literal["backfill"]  # an asset has at most one episode on each
State = Literal["opened", "realarmed", "closed"]
Count = Annotated[int, msgspec.Meta(ge=1, le=10**6)]


class Rules(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    on_delay: Count = 3  # periods in a row with flagged records that open an incident
    off_delay: Count = 20  # periods in a row below the deadband that close it
    deadband: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.1  # a share of the threshold
    realarm_factor: Annotated[float, msgspec.Meta(gt=1, le=1e30)] = 4.0  # times the recent peak
    silent_seconds: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None  # None: by the model


def read_rules(values: object) -> Rules:
    try:
        return msgspec.convert(values, Rules)
    except msgspec.ValidationError as error:
        names = ", ".join(Rules.__struct_fields__)
        raise LatentwatchError(f"{str(error)[:200]}; the rules are {names}") from None


class Episode(msgspec.Struct):
    """An incident, or a streak of flagged records that may become one."""

    kind: Kind
    asset: Scalar
    started: float  # seconds
    salt: float  # when its first record arrived, so that a replay gets new ids
    sensors: list[str] = []  # that have been missing or stuck
    entries: int = 0  # written so far; none until it opens
    ended: float = 0.0  # the time of its last faulty record
    records: int = 0  # flagged ones
    peak: float = 0.0
    top_sensors: list[SensorShare] = []  # at the peak
    recent_peak: float = 0.0
    level: float = 0.0  # like `recent_peak`, but it falls faster
    leaders: set[str] = set()  # sensors that have held most of the blame
    calm: int = 0  # records in a row below the deadband
    surprising: int = 0  # records in a row that jump, or that a new sensor leads
    since_alarm: int = 0  # flagged records
    periods: int = 0  # of the model, that `records` stands for
    calm_periods: int = 0  # likewise for `calm`, and so on
    surprising_periods: int = 0
    since_alarm_periods: int = 0
    arrived: float = 0.0  # when its last record did
    clock_shift: float = 0.0  # by which its asset's clock has been set since it started
    idle: int = 0  # live records since then, if it is a backfill's
    is_backfill: bool = False  # its records are not on their asset's live line
    withheld_for: float | None = None  # the start of the live incident that held back its alarm
    unconfirmed: list["Incident"] = []  # the entries of a gap that may be only a wrong time

    @property
    def start(self) -> float:
        """By its asset's present clock."""
        return self.started + self.clock_shift

    def extend_to(self, seconds: float, margin: float) -> None:
        """A step back of over `margin` seconds, or a vast one, is a clock that has been set."""
        if not -margin <= seconds - self.ended < FAR:
            self.clock_shift += seconds - self.ended
        self.ended = seconds

    @property
    def track(self) -> Track:
        return "backfill" if self.is_backfill else self.kind

    @property
    def is_alarm(self) -> bool:
        return bool(self.entries) or self.withheld_for is not None

    @property
    def id(self) -> str:
        parts = self.kind, self.asset, self.started, self.salt
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Incident(msgspec.Struct, kw_only=True):
    incident_id: str
    state: State
    kind: Kind
    event_id: str
    asset: Scalar
    sensors: list[str]
    id: Scalar = None  # of the record that changed the state
    time: Scalar
    started: Scalar
    duration_seconds: float | None
    records: int
    peak: float | None
    score: float | None = None
    reconstruction_error: float | None = None
    threshold: float
    model: str
    top_sensors: list[SensorShare]
