"""What a source has delivered, before its names are matched with the model's."""

from datetime import UTC, datetime
from functools import lru_cache

import msgspec

from latentwatch.batch import Scalar


class Record(msgspec.Struct, array_like=True, gc=False):
    """Values by the source's names. `quality` is the source's own, and holds for all of them."""

    asset: Scalar
    time: Scalar
    values: dict[str, Scalar]
    quality: Scalar = None


class Reading(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One value from a source that reports by exception. A good one has no `quality`."""

    asset: str
    name: str
    seconds: float
    value: Scalar
    quality: Scalar = None

    def record(self) -> Record:
        return Record(self.asset, iso_time(self.seconds), {self.name: self.value}, self.quality)


@lru_cache(1024)
def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
