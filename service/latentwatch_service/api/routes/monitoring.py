"""Status, the live view, health and metrics."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec
import prometheus_client
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse

from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch_service.api import schemas
from latentwatch_service.api.replies import json_response
from latentwatch_service.api.routes.dependencies import (
    NamedDetector,
    api_router,
    error_docs,
    supervisors,
)
from latentwatch_service.monitoring import summaries
from latentwatch_service.monitoring.redis_health import check_redis, diagnose
from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.worker.supervisor import Supervisor
from latentwatch_service.worker.watchdog import check_flow

PROBE_SECONDS = 1.0  # how long readiness and a scrape wait for Redis

router = api_router("monitoring")
probes = APIRouter(tags=["monitoring"])


@router.get("/status", response_model=schemas.Status)
async def read_status(detector: NamedDetector, request: Request) -> schemas.Status | Response:
    """If Redis cannot even be read, the 503 still lists the `problems`."""
    try:
        return await _status(detector, request)
    except REDIS_ERRORS as error:
        detector.problems.report(*(found := diagnose(error)))
        return json_response({"detail": found[1], "problems": detector.problems.current()}, 503)


async def _status(detector: NamedDetector, request: Request) -> schemas.Status:
    await detector.refresh()
    await check_flow(detector)
    await detector.problems.sync()
    active = detector.active
    model, partitions = active.model, active.settings.partitions
    return schemas.Status(
        detector=detector.name,
        problems=msgspec.to_builtins(detector.problems.current()),
        model=model.id,
        score_kind=model.manifest.score_kind,
        period=model.manifest.period,
        device=model.runtime.device,
        device_reason=model.runtime.reason,
        threshold=active.threshold,
        false_alarm_rate=active.false_alarm_rate,
        shadow=active.settings.shadow,
        drift=summaries.drift(await detector.summaries(summaries.DRIFT_SECONDS), model),
        replicas=len(detector.replicas),
        partitions=partitions,
        partitions_here=supervisors(request)[detector.name].partitions,
        **model.manifest.names(),
        **msgspec.structs.asdict(await detector.store.totals(partitions)),
    )


@router.get("/detectors")
async def list_detectors(request: Request) -> list[str]:
    return list(supervisors(request))


@router.get("/live")
async def read_live_view(detector: NamedDetector) -> dict[str, Any]:
    """What the dashboard draws: scores by asset, their histogram, and who is flagged most."""
    return summaries.live_view(await detector.summaries(summaries.VIEW_SECONDS))


@probes.get("/healthz", responses=error_docs({503: "A worker keeps failing"}))
async def check_health(request: Request) -> schemas.Health:
    """Whether the workers run. Redis being down is no reason to restart the service."""
    for name, supervisor in supervisors(request).items():
        if not supervisor.healthy:
            raise HTTPException(503, f"a worker of {name} keeps failing; see the log")
    return schemas.Health()


@probes.get("/readyz", responses=error_docs({503: "Records cannot be taken now"}))
async def check_readiness(request: Request) -> schemas.Health:
    """Whether the workers run and Redis can be written."""
    async with asyncio.timeout(PROBE_SECONDS):
        for supervisor in supervisors(request).values():
            if cause := await check_redis(supervisor.detector.store, supervisor.detector.problems):
                raise HTTPException(503, cause)
    return await check_health(request)


@probes.get("/metrics", response_class=PlainTextResponse)
async def read_metrics(request: Request) -> Response:
    await asyncio.gather(*map(_update_gauges, supervisors(request).values()))
    media_type = prometheus_client.CONTENT_TYPE_PLAIN_0_0_4
    return Response(prometheus_client.generate_latest(), media_type=media_type)


async def _update_gauges(supervisor: Supervisor) -> None:
    detector, totals, drift, is_up = supervisor.detector, None, None, False
    with suppress(*REDIS_ERRORS):
        async with asyncio.timeout(PROBE_SECONDS):
            is_up = not await check_redis(detector.store, detector.problems)
            totals = await detector.store.totals(detector.active.settings.partitions)
            drift = summaries.drift(
                await detector.summaries(summaries.DRIFT_SECONDS), detector.active.model
            )
    detector.metrics.clear_gauges()
    gauge, model = detector.metrics.set_gauge, detector.active.model
    about = {"model": model.id, "device": model.runtime.device}
    gauge("model_info", "The active model, and the device that runs it", 1, **about)
    gauge("threshold", "Records that score above this are flagged", detector.active.threshold)
    gauge("partitions_owned", "Partitions that this replica works on", len(supervisor.partitions))
    gauge("redis_up", "Whether Redis can be written", is_up)
    listed = {problem.kind for problem in detector.problems.current()}
    for kind in Kind.__members__:
        gauge("problem", "Whether status lists a problem of this kind", kind in listed, kind=kind)
    if totals:
        gauge("backlog_records", "Records that wait to be scored", totals.backlog)
        gauge("backlog_age_seconds", "Wait of the oldest of them", totals.backlog_age_seconds)
        for stream, count in totals.trimmed.items():
            gauge("trimmed_entries", "Output entries that have been trimmed", count, stream=stream)
        gauge("open_incidents", "Incidents that have not closed", totals.open_incidents)
        meaning = "Whether scoring waits for this consumer group to acknowledge its entries"
        gauge("paused", meaning, bool(totals.paused_by), group=totals.paused_by or "")
    if drift:
        gauge("drifted", "Whether live records have moved away from training", drift["drifted"])
        gauge("score_drift", "The live median score over training's", drift["score_ratio"])
        for sensor in drift["sensors"]:
            meaning = "For a sensor that has drifted, the share of readings outside its usual range"
            gauge("sensor_drift", meaning, sensor["outside"], sensor=sensor["name"])
