"""The FastAPI application: status, threshold, pages of output, health, metrics and OpenAPI."""

import asyncio
import logging
from dataclasses import asdict
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
import prometheus_client
from fastapi import (
    APIRouter,
    Depends,
    FastAPI,
    Header,
    HTTPException,
    Path,
    Query,
    Request,
    Response,
)
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from pydantic import ValidationError

from latentwatch.batch import MAX_NAME_LENGTH
from latentwatch.errors import LatentwatchError
from latentwatch_service import dead_letters, schemas
from latentwatch_service.connection import REDIS_ERRORS
from latentwatch_service.entries import RESET
from latentwatch_service.front import as_refusal
from latentwatch_service.keys import partition_of
from latentwatch_service.metrics import Reading, Scrape
from latentwatch_service.service import Served, Service
from latentwatch_service.settings import Settings

log = logging.getLogger("latentwatch")

PROBE_SECONDS = 1.0  # how long readiness and a scrape wait for Redis


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Everything = Annotated[Service, Depends(_service)]


async def _served(
    service: Everything,
    detector: Annotated[str | None, Query(description="Needed if several are served")] = None,
) -> Served:
    return service.find(detector)


One = Annotated[Served, Depends(_served)]
After = Annotated[
    str | None,
    Query(pattern=r"^[0-9]{1,19}(-[0-9]{1,19})?$", description="Without it, the newest entries"),
]
Limit = Annotated[int, Query(ge=1, le=1000)]


def _problems(meanings: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": schemas.Problem, "description": why} for code, why in meanings.items()}


_COMMON = _problems(
    {
        400: "Several detectors are served, and none was named",
        401: "The token is missing or wrong",
        403: "The Origin or the Host is foreign",
        404: "No such detector",
        422: "The input cannot be used",
        503: "Redis is unreachable or full",
    }
)
_BODIES = _problems({413: "Past a limit on size", 415: "An encoding other than gzip"})

# The guard checks the tokens. These two only show them in OpenAPI.
api = APIRouter(
    prefix="/v1",
    responses=_COMMON,
    dependencies=[Depends(HTTPBearer(scheme_name="API token", auto_error=False))],
)
admin = APIRouter(
    prefix="/v1/admin",
    tags=["admin"],
    responses=_COMMON,
    dependencies=[Depends(HTTPBearer(scheme_name="Admin token", auto_error=False))],
)
probes = APIRouter(tags=["monitoring"])


def create_app(service: Service) -> FastAPI:
    app: FastAPI = FastAPIOffline(  # Swagger UI from this server, for plants with no internet
        title="latentwatch",
        summary="Real-time anomaly scoring for sensor data",
        version=version("latentwatch"),
        redoc_url=None,
        redirect_slashes=False,
        max_body_size=2**16,
    )
    app.state.service = service
    for router in (_describe_bulk_routes(service), api, admin, probes):
        app.include_router(router)
    for kind in (LatentwatchError, *REDIS_ERRORS):
        app.add_exception_handler(kind, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse_invalid)
    app.add_exception_handler(ValidationError, _refuse_invalid)
    return app


def _describe_bulk_routes(service: Service) -> APIRouter:
    """`Front` answers these two, so they stand here only to be documented."""
    router = APIRouter(
        prefix="/v1", tags=["records"], responses=_COMMON | _BODIES, dependencies=api.dependencies
    )
    body = schemas.records_body(next(iter(service.served.values())).detector.active.model)
    busy = _problems({409: "The key was used for another body", 429: "The backlog is full"})

    @router.post(
        "/records",
        status_code=202,
        response_model=schemas.Accepted,
        responses=busy,
        openapi_extra=body,
    )
    async def store_records(
        _: One, idempotency_key: Annotated[str | None, Header()] = None
    ) -> None:
        """Answers once Redis holds the records. A retry with the same key stores nothing twice."""

    @router.post("/score", response_model=schemas.Scored, openapi_extra=body)
    async def score_records(_: One) -> None:
        """Scores the records at once, and stores nothing."""

    return router


@api.get("/anomalies", tags=["output"], response_model=schemas.Page)
async def read_anomalies(served: One, after: After = None, limit: Limit = 100) -> Response:
    """The events of flagged records, as they stand in the Redis stream."""
    return await _page(served, served.detector.store.keys.anomalies, after, limit)


@api.get("/dead-letters", tags=["output"], response_model=schemas.Page)
async def read_dead_letters(served: One, after: After = None, limit: Limit = 100) -> Response:
    """Stream input that could not be scored, with the reason."""
    return await _page(served, served.detector.store.keys.dead_letters, after, limit)


async def _page(served: Served, stream: str, after: str | None, limit: int) -> Response:
    entries = await served.detector.store.page(stream, after, limit)
    page = {
        "entries": [msgspec.Raw(body) for _, body in entries],
        "next": entries[-1][0] if entries else after or "0-0",
    }
    return Response(msgspec.json.encode(page), media_type="application/json")


@api.get("/status", tags=["monitoring"])
async def read_status(served: One) -> schemas.Status:
    detector = served.detector
    await detector.refresh()
    active = detector.active
    model, partitions = active.model, active.settings.partitions
    return schemas.Status(
        detector=detector.name,
        model=model.id,
        score_kind=model.manifest.score_kind,
        device=model.runtime.device,
        device_reason=model.runtime.reason,
        threshold=active.threshold,
        false_alarm_rate=active.false_alarm_rate,
        replicas=len(detector.replicas),
        partitions=partitions,
        partitions_here=served.crew.partitions,
        sensors=list(model.sensors),
        asset_column=model.manifest.asset_column,
        time_column=model.manifest.time_column,
        tag_columns=list(model.manifest.tag_columns),
        **asdict(await detector.store.totals(partitions)),
    )


@admin.get("/threshold")
async def read_threshold(served: One) -> schemas.Threshold:
    await served.detector.refresh()
    return schemas.Threshold.model_validate(served.detector.active, from_attributes=True)


@admin.put(
    "/threshold",
    responses=_problems({413: "Past a limit on size"}),
    openapi_extra=schemas.json_body(
        schemas.ThresholdChange.model_json_schema(),
        {"a number": {"threshold": 3.2}, "a false-alarm rate": {"false_alarm_rate": 0.001}},
    ),
)
async def set_threshold(served: One, request: Request) -> schemas.Threshold:
    """Every record accepted after this returns is judged by the new threshold."""
    change = schemas.ThresholdChange.model_validate_json(await request.body())

    def revise(settings: Settings) -> Settings:
        if change.false_alarm_rate is not None:
            return settings.with_rate(change.false_alarm_rate)
        return settings.with_threshold(change.threshold or 0.0)

    by = request.client.host if request.client else "unknown"
    active = await served.detector.change(revise, by)
    log.info("%s: threshold set to %.4g from %s", served.detector.name, active.threshold, by)
    return schemas.Threshold.model_validate(active, from_attributes=True)


@admin.post("/assets/{asset:path}/reset", status_code=202)
async def reset_asset(
    served: One, asset: Annotated[str, Path(max_length=MAX_NAME_LENGTH)]
) -> schemas.Queued:
    """Forget an asset's history and baseline, after an overhaul. Its next records start anew."""
    partition = partition_of(asset, served.detector.active.settings.partitions)
    await served.detector.store.enqueue(partition, RESET + asset.encode())
    log.info("%s: asset %r starts anew", served.detector.name, asset)
    return schemas.Queued(asset=asset)


@admin.post("/dead-letters/resend")
async def resend_dead_letters(served: One) -> schemas.Resent:
    """Move the dead letters that the active model can score back to the input."""
    resent, kept = await dead_letters.resend(served.detector)
    return schemas.Resent(resent=resent, kept=kept)


@probes.get("/healthz", responses=_problems({503: "A worker keeps failing"}))
async def check_health(service: Everything) -> schemas.Health:
    """Whether the workers run. Redis being down is no reason to restart the service."""
    for name, served in service.served.items():
        if not served.crew.healthy:
            raise HTTPException(503, f"a worker of {name} keeps failing; see the log")
    return schemas.Health()


@probes.get("/readyz", responses=_problems({503: "Records cannot be taken now"}))
async def check_readiness(service: Everything) -> schemas.Health:
    """Whether the workers run and Redis answers."""
    async with asyncio.timeout(PROBE_SECONDS):
        for served in service.served.values():
            await served.detector.store.ping()
    return await check_health(service)


@probes.get("/metrics", response_class=PlainTextResponse)
async def read_metrics(service: Everything) -> Response:
    readings = await asyncio.gather(*map(_reading, service.served.values()))
    parts = (Scrape(readings), prometheus_client.PROCESS_COLLECTOR)
    content = b"".join(map(prometheus_client.generate_latest, parts))
    return Response(content, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)


async def _reading(served: Served) -> Reading:
    detector = served.detector
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            totals = await detector.store.totals(detector.active.settings.partitions)
    except REDIS_ERRORS:
        totals = None
    return Reading(detector, served.meters, len(served.crew.partitions), totals)


async def _refuse(request: Request, error: Exception) -> Response:
    refusal = as_refusal(error)
    return JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)


async def _refuse_invalid(request: Request, error: Any) -> Response:
    """FastAPI's own answer echoes the input, and fails when that holds NaN."""
    first = error.errors()[0]
    place = "".join(f"{part}: " for part in first["loc"][-1:])
    return JSONResponse({"detail": place + first["msg"].removeprefix("Value error, ")}, 422)
