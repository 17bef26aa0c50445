"""Read what the workers wrote: events, incidents and dead letters."""

from typing import Any

import msgspec
from fastapi import Response

from latentwatch_service.api import schemas
from latentwatch_service.api.replies import json_response
from latentwatch_service.api.routes.dependencies import After, Limit, NamedDetector, api_router
from latentwatch_service.detector.detector import Detector

router = api_router("output")


@router.get("/anomalies", response_model=schemas.Page)
async def read_anomalies(
    detector: NamedDetector, after: After = None, limit: Limit = 100
) -> Response:
    """The events of flagged records, as they stand in the Redis stream."""
    return await _page(detector, detector.store.keys.anomalies, after, limit)


@router.get("/dead-letters", response_model=schemas.Page)
async def read_dead_letters(
    detector: NamedDetector, after: After = None, limit: Limit = 100
) -> Response:
    """Stream input that could not be scored, with the reason."""
    return await _page(detector, detector.store.keys.dead_letters, after, limit)


@router.get("/incidents", response_model=schemas.Page)
async def read_incidents(
    detector: NamedDetector, after: After = None, limit: Limit = 100
) -> Response:
    """Incidents as they open, re-alarm and close."""
    return await _page(detector, detector.store.keys.incidents, after, limit)


@router.get("/incidents/open")
async def read_open_incidents(detector: NamedDetector, limit: Limit = 100) -> list[dict[str, Any]]:
    """The latest entry of each incident that has not closed, highest peak first."""
    incidents = map(msgspec.json.decode, await detector.store.open_incidents(limit))
    return sorted(incidents, key=lambda incident: (-(incident["peak"] or 0), incident["event_id"]))


async def _page(detector: Detector, stream: str, after: str | None, limit: int) -> Response:
    entries = await detector.store.page(stream, after, limit)
    page = {
        "entries": [msgspec.Raw(body) for _, body in entries],
        "next": entries[-1][0] if entries else after or "0-0",
    }
    return json_response(page)
