"""Status, the live view, health and metrics."""

import asyncio
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import prometheus_client
from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import PlainTextResponse

from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch_service.api import schemas
from latentwatch_service.api.routes.dependencies import Everything, One, api_router, problems
from latentwatch_service.monitoring import summaries as pulse
from latentwatch_service.monitoring.metrics import Scrape, Snapshot
from latentwatch_service.service import Served

PROBE_SECONDS = 1.0  # how long readiness and a scrape wait for Redis
DRIFT_PULSES, VIEW_PULSES = 120, 300  # seconds in which records came

router = api_router("monitoring")
probes = APIRouter(tags=["monitoring"])


@router.get("/status")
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
        shadow=active.settings.shadow,
        drift=pulse.drift(await _pulses(served, DRIFT_PULSES), model),
        replicas=len(detector.replicas),
        partitions=partitions,
        partitions_here=served.supervisor.partitions,
        **model.manifest.names(),
        **asdict(await detector.store.totals(partitions)),
    )


@router.get("/detectors")
async def list_detectors(service: Everything) -> list[str]:
    return list(service.served)


@router.get("/live")
async def read_live_view(served: One) -> dict[str, Any]:
    """What the dashboard draws: scores by asset, their histogram, and who is flagged most."""
    return pulse.live_view(await _pulses(served, VIEW_PULSES))


async def _pulses(served: Served, count: int) -> list[pulse.ScoreSummary]:
    store, model = served.detector.store, served.detector.active.model
    return pulse.read_summaries(
        [body for _, body in await store.page(store.keys.pulse, None, count)], model
    )


@probes.get("/healthz", responses=problems({503: "A worker keeps failing"}))
async def check_health(service: Everything) -> schemas.Health:
    """Whether the workers run. Redis being down is no reason to restart the service."""
    for name, served in service.served.items():
        if not served.supervisor.healthy:
            raise HTTPException(503, f"a worker of {name} keeps failing; see the log")
    return schemas.Health()


@probes.get("/readyz", responses=problems({503: "Records cannot be taken now"}))
async def check_readiness(service: Everything) -> schemas.Health:
    """Whether the workers run and Redis answers."""
    async with asyncio.timeout(PROBE_SECONDS):
        for served in service.served.values():
            await served.detector.store.ping()
    return await check_health(service)


@probes.get("/metrics", response_class=PlainTextResponse)
async def read_metrics(service: Everything) -> Response:
    snapshots = await asyncio.gather(*map(_snapshot, service.served.values()))
    parts = (Scrape(snapshots), prometheus_client.PROCESS_COLLECTOR)
    content = b"".join(map(prometheus_client.generate_latest, parts))
    return Response(content, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)


async def _snapshot(served: Served) -> Snapshot:
    detector, totals, drift = served.detector, None, None
    with suppress(*REDIS_ERRORS):
        async with asyncio.timeout(PROBE_SECONDS):
            totals = await detector.store.totals(detector.active.settings.partitions)
            drift = pulse.drift(await _pulses(served, DRIFT_PULSES), detector.active.model)
    return Snapshot(detector, served.metrics, len(served.supervisor.partitions), totals, drift)
