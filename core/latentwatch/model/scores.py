"""The result of scoring a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latentwatch.batch import Batch, Floats, Ints, Mask
from latentwatch.model.attribution import Attribution, Attributor, SensorShare

if TYPE_CHECKING:
    import polars as pl


BROKEN_SCORE = 1e38  # finite in float32, and above every threshold that is allowed

Blame = Callable[[Ints], Floats]  # for some rows of a group, by sensor


class ScoredGroup(NamedTuple):
    """Rows that were scored together."""

    rows: Ints | slice  # of the batch
    inputs: Floats  # after preprocessing, with NaN for missing readings
    error: Floats  # of the reconstruction
    score: Floats
    blame: Blame | None = None  # what the asset's history adds


@dataclass
class Scores:
    """One entry for each input row, in order. A rejected row's score is NaN.

    Example:
        scores = model.score("today.csv")
        print(scores.score[scores.is_anomaly], scores["reconstruction_error"], scores.rejected)
    """

    score: Floats
    reconstruction_error: Floats
    is_anomaly: Mask
    threshold: float
    batch: Batch = field(repr=False)
    groups: list[ScoredGroup] = field(repr=False)
    _attributor: Attributor = field(repr=False)
    rows: int = field(repr=False)  # that were scored, and that the groups refer to
    row_of: Ints | None = field(default=None, repr=False)  # None: each entry is one of those rows

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self.columns()[column]

    @property
    def rejected(self) -> Mapping[int, str]:
        """The reason for each row that has no score."""
        return self.batch.rejected

    @cached_property
    def missing(self) -> dict[int, list[str]]:
        """The sensors that were imputed, for the rows that lacked any."""
        return self.batch.missing(self._attributor.sensors)

    def by_record(self, row_of: Ints | None) -> "Scores":
        """The scores of rows as those of their records. Records that were merged share theirs."""
        if row_of is None:
            return self
        score, error, flags = (column[row_of] for column in self.columns().values())
        batch = self.batch.take(row_of.tolist())
        row_of = row_of if self.row_of is None else self.row_of[row_of]
        return replace(
            self,
            score=score,
            reconstruction_error=error,
            is_anomaly=flags,
            batch=batch,
            row_of=row_of,
        )

    def top_sensors(self, rows: Sequence[int] | Ints) -> list[list[SensorShare]]:
        """For each of these rows, the sensors most to blame, largest share first."""
        return self._attribute(np.asarray(rows, np.intp)).top_sensors

    @cached_property
    def attribution(self) -> Attribution:
        """The sensors to blame for each flagged row. It is computed once, on first use."""
        return self._attribute(np.flatnonzero(self.is_anomaly))

    def to_polars(self, top_sensor: bool = True) -> "pl.DataFrame":
        """The three columns, null in rejected rows; then `top_sensor`, `missing` and `rejected`."""
        import polars as pl

        def sparse(cells: Mapping[int, str]) -> pl.Series:
            column = pl.repeat(None, len(self), dtype=pl.String, eager=True)
            rows = sorted(cells)
            return column.scatter(rows, [cells[row] for row in rows]) if rows else column

        return pl.DataFrame(self.columns(), nan_to_null=True).with_columns(
            pl.when(pl.col("score").is_not_null()).then("is_anomaly"),
            **({"top_sensor": sparse(self.attribution.leaders)} if top_sensor else {}),
            missing=sparse({row: ", ".join(names) for row, names in self.missing.items()}),
            rejected=sparse(self.rejected),
        )

    def columns(self) -> dict[str, NDArray[Any]]:
        return {
            "score": self.score,
            "reconstruction_error": self.reconstruction_error,
            "is_anomaly": self.is_anomaly,
        }

    def _attribute(self, rows: Ints) -> Attribution:
        """A row that is in no group keeps its readings as its inputs."""
        values = self.batch.values[rows]
        inputs, blame = values.copy(), np.zeros(values.shape)
        scored = rows if self.row_of is None else self.row_of[rows]
        for group in self.groups if len(rows) else ():
            place = np.full(self.rows, -1)
            place[group.rows] = np.arange(len(group.inputs))
            within = place[scored] >= 0
            inputs[within] = group.inputs[place[scored[within]]]
            if group.blame:
                blame[within] = group.blame(place[scored[within]])
        return self._attributor.attribute(rows, values, inputs, blame)
