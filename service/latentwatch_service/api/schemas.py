"""The bodies of the HTTP API, as OpenAPI shows them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from latentwatch.model.manifest import HIGHEST_RATE, LOWEST_RATE
from latentwatch.model.model import MAX_THRESHOLD

IDEMPOTENCY_KEY = {
    "parameters": [{"name": "Idempotency-Key", "in": "header", "schema": {"type": "string"}}]
}


Skipped = Annotated[
    dict[str, int],
    Field(description="Parts of a CSV body that were left out", examples=[{"empty rows": 2}]),
]


class Error(BaseModel):
    detail: str = Field(description="The cause, and the remedy")


class Rejection(BaseModel):
    index: int
    reason: str = Field(examples=["no value for 'flow'; a score needs 2 of the 2 sensors"])


class Missing(BaseModel):
    """Sensors that a record lacks, and that are estimated from its others."""

    index: int
    sensors: list[str] = Field(examples=[["flow"]])


class Accepted(BaseModel):
    accepted: int = Field(examples=[999])
    rejected: list[Rejection]
    missing: list[Missing] = []
    skipped: Skipped = {}
    paused_by: str | None = Field(None, description="A consumer group that holds up scoring")


class Scored(BaseModel):
    threshold: float = Field(examples=[0.12])
    score: list[float | None] = Field(examples=[[0.01, 3.4, None]])
    reconstruction_error: list[float | None] = Field(examples=[[0.01, 3.4, None]])
    is_anomaly: list[bool | None] = Field(examples=[[False, True, None]])
    rejected: list[Rejection] = Field(
        examples=[[{"index": 2, "reason": "no value for 'flow'; a score needs 2 of the 2 sensors"}]]
    )
    missing: list[Missing] = []
    skipped: Skipped = {}


class ThresholdChange(BaseModel):
    """Give one of the two."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")

    threshold: Annotated[float, Field(ge=0, le=MAX_THRESHOLD)] | None = None
    false_alarm_rate: Annotated[float, Field(ge=LOWEST_RATE, le=HIGHEST_RATE)] | None = None

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if (self.threshold is None) == (self.false_alarm_rate is None):
            raise ValueError('give either "threshold" or "false_alarm_rate"')
        return self


class Threshold(BaseModel):
    threshold: float = Field(examples=[0.12])
    false_alarm_rate: float | None = Field(
        description="null when the threshold was given as a number", examples=[0.001]
    )


class Problem(BaseModel):
    kind: str = Field(examples=["webhook_failing"])
    message: str = Field(description="What is wrong, and the remedy")
    since: str = Field(examples=["2026-01-01T08:00:00.000+00:00"])


class Status(Threshold):
    """Totals are the detector's, over all replicas and restarts."""

    detector: str
    problems: list[Problem] = Field(description="What is wrong with the watching itself")
    model: str = Field(description="The start of the model file's checksum")
    score_kind: str
    device: Literal["cuda", "cpu"]
    device_reason: str
    period: float | None = Field(description="Seconds between an asset's rows in training")
    records_scored: int = Field(description="Partial records that were merged count as one")
    repeats: int = Field(description="Records that were sent twice, and counted once")
    late: int = Field(description="Records that did not follow their asset's earlier ones in time")
    anomalies: int
    dead_letters: int
    lost: int = Field(description="Records removed from the input or the dead letters unscored")
    trimmed: dict[str, int] = Field(description="Entries trimmed from each output stream")
    backlog: int = Field(description="Records that wait to be scored")
    backlog_age_seconds: float
    paused_by: str | None = Field(description="A consumer group that holds up scoring")
    open_incidents: int
    drift: dict[str, Any] | None = Field(description="Live readings and scores against training")
    shadow: str | None
    replicas: int
    partitions: int
    partitions_here: list[int] = Field(description="Those that the answering replica works on")
    sensors: list[str]
    asset_column: str | None
    time_column: str | None
    clock_column: str | None
    date_order: str | None
    time_zone: str | None = Field(description="Of times with no offset; null is UTC")
    tag_columns: list[str]
    missing_values: list[float]


class Page(BaseModel):
    entries: list[dict[str, Any]] = Field(description="Oldest first")
    next: str = Field(description="Pass this as `after` to go on", examples=["1767225600000-0"])
    gap: bool = Field(False, description="Entries that followed `after` have been trimmed")


class Group(BaseModel):
    name: str
    stream: str
    waiting: int = Field(description="Entries that it has not acknowledged")
    waiting_seconds: float


class Groups(BaseModel):
    groups: list[Group]


class Resent(BaseModel):
    resent: int
    kept: int = Field(description="Dead letters that the active model still cannot score")


class Models(BaseModel):
    active: str
    previous: str | None
    shadow: str | None
    flagged: dict[str, int] | None = Field(
        description="Records since the upload, by which of the two models flagged them",
        examples=[{"by_neither": 9950, "by_active": 30, "by_shadow": 2, "by_both": 18}],
    )


class Queued(BaseModel):
    asset: str


class Health(BaseModel):
    status: Literal["ok"] = "ok"


def json_body(schema: dict[str, Any], examples: dict[str, Any]) -> dict[str, Any]:
    """Describe a body that a route reads for itself, whatever its content type."""
    named = {name: {"value": value} for name, value in examples.items()}
    content = {"application/json": {"schema": schema, "examples": named}}
    return {"requestBody": {"required": True, "content": content}}


def records_body(sensors: tuple[str, ...]) -> dict[str, Any]:
    """The examples have the model's sensors, but no real reading: the document needs no token."""
    name = {"type": ["string", "number"]}
    record = {
        "type": "object",
        "description": "Sensor names and numbers, in any order. Unknown keys are ignored.",
        "properties": {
            "asset": name | {"description": "Which machine"},
            "time": name | {"description": "ISO 8601 or Unix time"},
            "id": name | {"description": "Echoed in the event"},
        },
        "additionalProperties": True,
    }
    readings = dict.fromkeys(sensors, 1.5)
    one = {"asset": "pump-1", "time": "2026-01-01T08:00:00Z", "id": "a1", **readings}
    return json_body(
        {"anyOf": [record, {"type": "array", "items": record}]},
        {"one record": one, "several": [one, {"asset": "pump-2", **readings}]},
    )
