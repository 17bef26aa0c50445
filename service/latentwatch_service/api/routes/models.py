"""The admin routes that change the model: shadow, compare, promote, roll back, retrain."""

from itertools import chain
from typing import Annotated

import msgspec
from fastapi import Query, Request, Response

from latentwatch.errors import LatentwatchError, listing
from latentwatch.model.model import Model
from latentwatch_service.api import schemas
from latentwatch_service.api.routes.dependencies import After, NamedDetector, admin_router, caller
from latentwatch_service.detector.detector import Detector
from latentwatch_service.detector.trial import try_model
from latentwatch_service.storage.settings import Settings

RECENT_BYTES = 2**23  # in one page, roughly

router = admin_router("models")
Expected = Annotated[str | None, Query(description="Refuse unless it is this model")]
_FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


@router.get("/models")
async def compare_models(detector: NamedDetector) -> schemas.Models:
    """The models, and how the active and the shadow one have judged the same live records."""
    await detector.refresh()
    settings = detector.active.settings
    flagged = await detector.store.comparison() if settings.shadow else None
    return schemas.Models(
        active=settings.model, previous=settings.previous, shadow=settings.shadow, flagged=flagged
    )


@router.put("/models/shadow", openapi_extra={"requestBody": {"required": True, "content": _FILE}})
async def upload_model(detector: NamedDetector, request: Request) -> schemas.Models:
    """Run a model file beside the active one. It writes no event until it is promoted."""
    content = await request.body()
    await try_model(content)
    model = await detector.open_model(content)

    def revise(settings: Settings) -> Settings:
        _check_fit(model, detector.active.model)
        return settings.revised(shadow=model.id)

    await detector.change(revise, caller(request), model)
    return await compare_models(detector)


@router.delete("/models/shadow")
async def drop_shadow(detector: NamedDetector, request: Request) -> schemas.Models:
    await detector.change(lambda settings: settings.revised(shadow=None), caller(request))
    return await compare_models(detector)


@router.post("/models/promote")
async def promote(
    detector: NamedDetector, request: Request, model: Expected = None
) -> schemas.Models:
    """Make the shadow model the active one."""
    return await _activate(detector, request, "shadow", model)


@router.post("/models/rollback")
async def roll_back(
    detector: NamedDetector, request: Request, model: Expected = None
) -> schemas.Models:
    """Make the previous model the active one again."""
    return await _activate(detector, request, "previous", model)


@router.get("/models/active", response_class=Response, responses={200: {"content": _FILE}})
async def download_model(detector: NamedDetector) -> Response:
    await detector.refresh()
    return Response(detector.active.model.content, media_type="application/octet-stream")


@router.get("/recent", response_class=Response, responses={200: {"content": _FILE}})
async def read_recent_records(detector: NamedDetector, after: After = None) -> Response:
    """For `latentwatch retrain`: a MessagePack list of [entry id, block], empty at the end."""
    store, entries, size = detector.store, list[tuple[str, bytes]](), 0
    while size < RECENT_BYTES and (page := await store.page(store.keys.recent, after or "0-0", 32)):
        entries += page
        after, size = page[-1][0], size + sum(len(body) for _, body in page)
    return Response(msgspec.msgpack.encode(entries), media_type="application/octet-stream")


async def _activate(
    detector: Detector, request: Request, role: str, expected: str | None
) -> schemas.Models:
    def revise(settings: Settings) -> Settings:
        if expected == settings.model:  # a retry of a request that went through
            return settings.revised()
        wanted = getattr(settings, role)
        if wanted is None or expected not in (None, wanted):
            raise LatentwatchError(f"there is no {'such ' * bool(wanted)}{role} model")
        return settings.with_active(wanted)

    await detector.change(revise, caller(request))
    return await compare_models(detector)


def _check_fit(new: Model, active: Model) -> None:
    """A shadow must read the same columns as the active model, since it gets the same records."""
    if new.id == active.id:
        raise LatentwatchError("that model is the active one already")
    names = [
        {*model.sensors, *chain.from_iterable(model.manifest.meta.values())}
        for model in (new, active)
    ]
    if odd := sorted((names[0] ^ names[1]) | set(new.sensors) ^ set(active.sensors)):
        raise LatentwatchError(
            f"the model differs from the active one in columns {listing(odd)}; "
            "train it on the same columns, or serve it as another detector"
        )
