"""Read what the workers wrote: events, incidents and dead letters."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from fastapi import Depends, Query, Response

from latentwatch.batch import asset_names
from latentwatch.columns import Columns
from latentwatch.errors import LatentwatchError
from latentwatch.formats.timestamps import meanings
from latentwatch.incidents.types import Kind as IncidentKind
from latentwatch_service.api import schemas
from latentwatch_service.api.replies import json_response
from latentwatch_service.api.routes.dependencies import After, Limit, NamedDetector, api_router
from latentwatch_service.detector.detector import Detector
from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.storage import outputs

SCAN_ENTRIES = 1000

router = api_router("output")
Time = Annotated[str | None, Query(description="By the entry's `time`: ISO 8601 or Unix time")]


class _Fields(msgspec.Struct):
    time: Any = None
    asset: Any = None
    kind: str | None = None


@dataclass
class Selection:
    after: After = None
    limit: Limit = 100
    since: Time = None
    until: Time = None

    def __post_init__(self) -> None:
        self.asset: str | None = None
        self.kind: str | None = None

    @property
    def filters(self) -> bool:
        return (self.since, self.until, self.asset, self.kind) != (None,) * 4

    def matching(self, page: outputs.Page, columns: Columns) -> outputs.Page:
        if not self.filters:
            return page
        fields = [msgspec.json.decode(body, type=_Fields) for _, body in page]
        assets = asset_names([x.asset for x in fields], len(page))
        zone = columns.time_zone
        first = _read_time(self.since, -math.inf, zone)[0]
        last = _read_time(self.until, math.inf, zone)[1]
        # An event has its time as it was sent, so in a repeated hour either meaning counts.
        seconds = np.array(meanings([x.time for x in fields], columns.date_order, zone))
        outside = np.logical_and(*((seconds < first) | (seconds > last))).tolist()
        return [
            entry
            for entry, own, asset, is_outside in zip(page, fields, assets, outside, strict=True)
            if self.asset in (None, asset) and self.kind in (None, own.kind)
            if not is_outside
        ]


Selected = Annotated[Selection, Depends()]


@router.get("/anomalies", response_model=schemas.Page)
async def read_anomalies(
    detector: NamedDetector, selection: Selected, asset: str | None = None
) -> Response:
    """The events of flagged records, as they stand in the Redis stream."""
    selection.asset = asset
    return await _page(detector, "anomalies", selection)


@router.get("/dead-letters", response_model=schemas.Page)
async def read_dead_letters(detector: NamedDetector, selection: Selected) -> Response:
    """Stream input that could not be scored, with the reason."""
    return await _page(detector, "dead_letters", selection)


@router.get("/incidents", response_model=schemas.Page)
async def read_incidents(
    detector: NamedDetector,
    selection: Selected,
    asset: str | None = None,
    kind: IncidentKind | None = None,
) -> Response:
    """Incidents as they open, re-alarm and close."""
    selection.asset, selection.kind = asset, kind
    return await _page(detector, "incidents", selection)


@router.get("/incidents/open", response_model=list[dict[str, Any]])
async def read_open_incidents(
    detector: NamedDetector,
    limit: Limit = 100,
    offset: Annotated[int, Query(ge=0, le=10**9, description="How many to skip")] = 0,
) -> Response:
    """The latest entry of each incident that has not closed, highest peak first."""
    entries = await outputs.open_incidents(detector.store, offset, limit)
    return json_response(list(map(msgspec.Raw, entries)))


async def _page(detector: Detector, stream: outputs.Stream, selection: Selection) -> Response:
    """Scan forwards from `after`, or else backwards from the newest, until the page is full."""
    store, columns = detector.store, detector.active.model.manifest
    count = SCAN_ENTRIES if selection.filters else selection.limit
    found, at, newest, has_gap = outputs.Page(), selection.after, None, False
    while len(found) < selection.limit:
        if at and selection.after:
            page, skipped = await outputs.read_after(store, stream, at, count)
            has_gap |= skipped
        else:
            page = await outputs.read_before(store, stream, at, count)
            newest = newest or (page[0][0] if page else "0-0")
        found += selection.matching(page, columns)[: selection.limit - len(found)]
        at = page[-1][0] if page else at
        if len(page) < count:
            break
    if has_gap and selection.after not in ("0", "0-0"):
        text = f"time(s) a reader of `{stream}` missed entries, which had been trimmed"
        detector.problems.count(Kind.reader_gap, 1, text, stream)
    bodies = [msgspec.Raw(body) for _, body in (reversed(found) if newest else found)]
    resume = newest or (found[-1][0] if len(found) == selection.limit else at)
    return json_response({"entries": bodies, "next": resume} | ({"gap": True} if has_gap else {}))


def _read_time(text: str | None, default: float, zone: str | None) -> tuple[float, float]:
    """Its earliest and its latest meaning."""
    if text is None:
        return default, default
    [earliest], [latest] = meanings([text], None, zone)
    if math.isnan(earliest):
        raise LatentwatchError(
            f"cannot read the time {text!r:.80}; write it as 2026-01-31T08:00:00Z"
        )
    return earliest, latest
