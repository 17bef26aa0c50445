"""The admin routes for the threshold, incident rules, assets, dead letters and consumer groups."""

import logging
from typing import Annotated, Any

import msgspec
from fastapi import HTTPException, Path, Request
from pydantic import TypeAdapter

from latentwatch.incidents.types import Rules, read_rules
from latentwatch.limits import MAX_NAME_LENGTH
from latentwatch.streams.keys import partition_of
from latentwatch_service.api import schemas
from latentwatch_service.api.routes.dependencies import NamedDetector, admin_router, caller
from latentwatch_service.detector import dead_letters
from latentwatch_service.storage import outputs
from latentwatch_service.storage.control import ResetAsset
from latentwatch_service.storage.failover import replicated
from latentwatch_service.storage.settings import Settings

log = logging.getLogger("latentwatch")
router = admin_router("admin")


@router.get("/threshold")
async def read_threshold(detector: NamedDetector) -> schemas.Threshold:
    await detector.refresh()
    return schemas.Threshold.model_validate(detector.active, from_attributes=True)


@router.put(
    "/threshold",
    openapi_extra=schemas.json_body(
        schemas.ThresholdChange.model_json_schema(),
        {"a number": {"threshold": 3.2}, "a false-alarm rate": {"false_alarm_rate": 0.001}},
    ),
)
async def set_threshold(detector: NamedDetector, request: Request) -> schemas.Threshold:
    """Every record accepted after this returns is judged by the new threshold."""
    change = schemas.ThresholdChange.model_validate_json(await request.body())

    def revise(settings: Settings) -> Settings:
        if change.false_alarm_rate is not None:
            return settings.with_rate(change.false_alarm_rate)
        return settings.with_threshold(change.threshold or 0.0)

    by = caller(request)
    active = await detector.change(revise, by)
    log.info("%s: threshold set to %.4g from %s", detector.name, active.threshold, by)
    return schemas.Threshold.model_validate(active, from_attributes=True)


@router.get("/rules")
async def read_incident_rules(detector: NamedDetector) -> dict[str, Any]:
    await detector.refresh()
    return msgspec.structs.asdict(detector.active.settings.rules)


@router.put(
    "/rules",
    openapi_extra=schemas.json_body(
        msgspec.json.schema(Rules)["$defs"]["Rules"], {"slower": {"on_delay": 10, "off_delay": 60}}
    ),
)
async def set_rules(detector: NamedDetector, request: Request) -> dict[str, Any]:
    """Change the incident rules that are given, and keep the others."""
    changes = TypeAdapter(dict[str, Any]).validate_json(await request.body())

    def revise(settings: Settings) -> Settings:
        return settings.revised(rules=read_rules(msgspec.structs.asdict(settings.rules) | changes))

    active = await detector.change(revise, caller(request))
    return msgspec.structs.asdict(active.settings.rules)


@router.post("/assets/{asset:path}/reset", status_code=202)
async def reset_asset(
    detector: NamedDetector, asset: Annotated[str, Path(max_length=MAX_NAME_LENGTH)]
) -> schemas.Queued:
    """Forget an asset's history and baseline, after an overhaul."""
    partition = partition_of(asset, detector.active.settings.partitions)
    async with replicated(detector.store):
        await detector.store.send(partition, ResetAsset(asset))
    log.info("%s: asset %r was reset", detector.name, asset)
    return schemas.Queued(asset=asset)


@router.post("/dead-letters/resend")
async def resend_dead_letters(detector: NamedDetector) -> schemas.Resent:
    """Move the dead letters that the active model can score back to the input."""
    resent, kept = await dead_letters.resend(detector)
    return schemas.Resent(resent=resent, kept=kept)


@router.get("/groups")
async def list_groups(detector: NamedDetector) -> schemas.Groups:
    """The consumer groups of the output streams. Redis keeps every entry until they have it."""
    groups = await outputs.groups(detector.store)
    return schemas.Groups.model_validate({"groups": groups}, from_attributes=True)


@router.delete("/groups/{name:path}")
async def remove_group(detector: NamedDetector, name: str) -> schemas.Groups:
    """Remove a consumer group from every output stream. Returns the groups that remain."""
    named = [group for group in await outputs.groups(detector.store) if group.name == name]
    if not named:
        raise HTTPException(404, "no consumer group has that name")
    for group in named:
        await outputs.remove_group(detector.store, group)
    log.info("%s: consumer group %r was removed", detector.name, name)
    return await list_groups(detector)
