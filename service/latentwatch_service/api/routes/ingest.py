"""`POST /v1/records`: decode records, and store them in the input streams."""

import hashlib
from collections.abc import Sequence
from functools import cache, partial

from fastapi import HTTPException, Request, Response

from latentwatch.streams.append import Idempotency, Receipt, append_call
from latentwatch.streams.scripts import Call
from latentwatch_service.api import schemas
from latentwatch_service.api.batcher import Batcher
from latentwatch_service.api.body import DecodedBodies, decode_bodies
from latentwatch_service.api.replies import (
    EXPECTED_ERRORS,
    RETRY_SOON,
    count_rejected,
    record_responses,
)
from latentwatch_service.api.routes.dependencies import (
    api_router,
    error_docs,
    find_detector,
    named_detector,
)
from latentwatch_service.api.uploads import receive_body
from latentwatch_service.detector.detector import Detector, LoadedSettings
from latentwatch_service.storage.appending import append
from latentwatch_service.storage.store import Store

router = api_router("records", named_detector)
_batcher = cache(Batcher)


@router.post(
    "/records",
    status_code=202,
    response_model=schemas.Accepted,
    responses=error_docs({409: "The key was used for another body", 429: "The backlog is full"}),
    openapi_extra=schemas.IDEMPOTENCY_KEY,
)
async def store_records(request: Request) -> Response:
    """Answers once Redis holds the records. A retry with the same key stores nothing twice.

    Besides JSON, both routes take JSON Lines, CSV, Arrow streams and Telegraf's JSON.
    """
    detector, body = find_detector(request), await receive_body(request)
    if key := dict(request.scope["headers"]).get(b"idempotency-key"):
        return (await _store(detector, [body], key))[0]
    return await _batcher(detector, _store).submit(body)


async def _store(detector: Detector, bodies: Sequence[bytes], key: bytes = b"") -> list[Response]:
    active, store, metrics = detector.active, detector.store, detector.metrics
    decoded, call = await detector.request_threads.run(_prepare, bodies, key, active, store)
    try:
        receipt = await append(store, call) if call else Receipt("stored")
        _check(receipt)
    except EXPECTED_ERRORS:
        metrics.refused.inc(len(bodies))
        raise
    if receipt.outcome == "repartitioned":
        await detector.refresh()
        return await _store(detector, bodies, key)

    metrics.accepted.inc(len(decoded.batch) - len(decoded.batch.rejected))
    count_rejected(detector, decoded.batch.rejected)
    paused = {"paused_by": receipt.paused_by} if receipt.paused_by else {}
    respond = partial(
        record_responses, decoded, active.model.sensors, 202, lambda _, n: {"accepted": n, **paused}
    )
    is_clean = decoded.batch.is_complete and not decoded.batch.rejected  # then there is no work
    return respond() if is_clean else await detector.request_threads.run(respond)


def _prepare(
    bodies: Sequence[bytes], key: bytes, active: LoadedSettings, store: Store
) -> tuple[DecodedBodies, Call | None]:
    decoded = decode_bodies(bodies, active.reader)
    if not (usable := decoded.batch.usable()):
        return decoded, None
    once = Idempotency(key, hashlib.sha256(bodies[0]).hexdigest()[:32]) if key else None
    sensors, partitions = active.model.sensors, active.settings.partitions
    return decoded, append_call(usable, sensors, store.keys, partitions, store.max_backlog, once)


def _check(receipt: Receipt) -> None:
    if receipt.outcome == "conflict":
        raise HTTPException(409, "this Idempotency-Key was used for another body; use a new key")
    if receipt.outcome == "full":
        detail = f"nothing was stored because the backlog is full: {receipt.why_full}"
        raise HTTPException(429, detail, RETRY_SOON)
