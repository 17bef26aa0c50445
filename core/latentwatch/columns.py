"""The names that a model reads from a record or a table."""

from typing import Any, Literal

import msgspec

DateOrder = Literal["dmy", "mdy", "ymd"]


class Columns(msgspec.Struct, frozen=True, kw_only=True):
    sensors: tuple[str, ...]
    asset_column: str | None = None
    time_column: str | None = None
    clock_column: str | None = None  # the time of day, if the time column holds only the date
    date_order: DateOrder | None = None  # None if dates start with a four-digit year
    time_zone: str | None = None  # of times with no offset. None is UTC.
    tag_columns: tuple[str, ...] = ()
    missing_values: tuple[float, ...] = ()  # numbers that stand for no reading

    @property
    def meta(self) -> dict[str, tuple[str, ...]]:
        """The roles beside the readings (asset, time, id, tags), each with its names in order."""
        aliases = {"asset": self.asset_column, "time": self.time_column, "id": None}
        aliases.update(dict.fromkeys(self.tag_columns))
        return {
            role: (role,) if alias in (None, role) else (str(alias), role)
            for role, alias in aliases.items()
        }

    @property
    def period(self) -> float | None:
        """The seconds between an asset's rows, where a model is at hand that knows them."""
        return None

    def names(self) -> dict[str, Any]:
        """The fields of this class, without those that a subclass adds."""
        return {name: getattr(self, name) for name in Columns.__struct_fields__}


UNKNOWN = Columns(sensors=())
