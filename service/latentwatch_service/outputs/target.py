"""What the delivery loop gives to a target, and what it needs back."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from latentwatch_service.monitoring.remedies import Kind


class Verdict(Enum):
    """What a failed call says about the entry and the receiver."""

    refused = auto()  # either may be at fault; a call with another entry tells which
    overloaded = auto()  # slow down; if it lasts, the entry may be the cause
    unavailable = auto()  # no entry would get through now


@dataclass(frozen=True)
class Failure:
    verdict: Verdict
    cause: str  # shown in status and the log, so it holds no secret
    wait: float = 0.0  # seconds for which the receiver asks to be left alone


class Target(Protocol):
    name: str  # of its cursor in Redis
    failing: Kind
    dropped: Kind

    @property
    def gone(self) -> Failure | None:
        """The failure that has disabled it until a restart, if any."""

    async def send(self, incident: dict[str, Any], written: float) -> Failure | None:
        """Make one call, which ends in bounded time and raises nothing."""
