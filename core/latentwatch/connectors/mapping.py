"""Match the names that a source uses with the model's, and build the service's records."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain

from latentwatch.batch import Scalar
from latentwatch.client.chunking import as_json
from latentwatch.columns import Columns
from latentwatch.connectors.records import Record
from latentwatch.connectors.report import Count, Report
from latentwatch.formats.names import fold
from latentwatch.formats.numbers import STATUS_WORDS, UNCHANGED_WORD, parse_number

_SWITCH_WORDS = {"on": 1, "off": 0}
_MAX_LEVELS = 16  # of a name, counted from its end, that are tried as a sensor
_MAX_NAMES = 2**17  # whose match is cached

Fields = dict[str, Scalar]


class SensorMapping:
    """A name such as `motor.current` is the sensor `motor_current`, or else `current`.

    If several of an asset's names fit a sensor, the closest fit counts. If two fit equally well,
    neither does, since their readings would be mixed.
    """

    def __init__(self, columns: Columns, renames: Mapping[str, str], report: Report) -> None:
        self.columns, self._report = columns, report
        self._exact = set(columns.sensors)
        meta = [*chain(*columns.meta.values()), *filter(None, [columns.clock_column])]
        self._meta = {_plain(name): name for name in meta}
        self._targets = {_plain(sensor): sensor for sensor in columns.sensors}
        known = self._meta | self._targets
        self._targets |= {_plain(old): known.get(_plain(new), "") for old, new in renames.items()}
        self._match = lru_cache(_MAX_NAMES)(self._find)
        self._closest: dict[tuple[Scalar, str], tuple[int, dict[str, str]]] = {}
        if unknown := [new for new in renames.values() if _plain(new) not in known]:
            report.state("renames", f"--rename: the model has no sensor {unknown[0]!r}.", True)

    def is_sensor(self, name: str) -> bool:
        return self._match(name)[0] in self._exact

    def encode(self, records: Sequence[Record]) -> tuple[bytes, list[int]]:
        """A request's body, and the number of readings in each of its records."""
        for asset, name in {(record.asset, name) for record in records for name in record.values}:
            self._claim(asset, name)
        built, sizes = [], []
        for record in records:
            fields, readings = self._split(record)
            if record.quality is not None:
                for sensor, value in readings.items():
                    built.append(fields | {"sensor": sensor, "value": value})
                    built[-1]["quality"] = record.quality
                    sizes.append(1)
            elif readings:
                built.append(fields | readings)
                sizes.append(len(readings))
        return as_json(built), sizes

    def _split(self, record: Record) -> tuple[Fields, Fields]:
        asset = record.asset
        fields: Fields = {"time": record.time}
        readings: Fields = {}
        for name, value in record.values.items():
            target, distance = self._match(name)
            if not target:
                self._report.count(Count.UNKNOWN, name)
            elif target not in self._exact:
                if target not in ("asset", self.columns.asset_column):
                    fields[target] = value
                elif asset is None:
                    asset = value
            elif (closest := self._closest[record.asset, target])[0] < distance:
                self._report.count(Count.UNKNOWN, name)
            elif len(closest[1]) > 1:
                self._report.count(Count.AMBIGUOUS, " and ".join(sorted(closest[1].values())))
            else:
                readings[target] = self._number(name, value) if type(value) is str else value
        if asset is not None:
            fields["asset"] = asset
        for sensor, value in readings.items():
            self._report.saw(asset, sensor, value, record.time)
        return fields, readings

    def _number(self, name: str, text: str) -> Scalar:
        word = text.strip().lower()
        if word == UNCHANGED_WORD:
            return word
        number = _SWITCH_WORDS.get(word, parse_number(text))
        if number is None and word not in STATUS_WORDS:
            self._report.count(Count.NOT_A_NUMBER, f"{name} = {text!r}")
        return number

    def _claim(self, asset: Scalar, name: str) -> None:
        target, distance = self._match(name)
        if target in self._exact:
            closest = self._closest.get((asset, target))
            if closest is None or distance < closest[0]:
                self._closest[asset, target] = distance, {_plain(name): name}
            elif distance == closest[0]:
                closest[1][_plain(name)] = name

    def _find(self, name: str) -> tuple[str, int]:
        """The model's name, if any, and how many leading levels were left out to match it."""
        if name in self._exact:
            return name, 0
        starts = [0, *[found.end() for found in re.finditer(r"[./]", name)][-_MAX_LEVELS:]]
        for distance, start in enumerate(starts):
            if (plain := _plain(name[start:])) in self._targets:
                return self._targets[plain], distance
        return self._meta.get(_plain(name), ""), 0


def _plain(name: str) -> str:
    """Without case, spacing, and the marks between levels."""
    return re.sub(r"[./_\-\[\]]", "", fold(name))
