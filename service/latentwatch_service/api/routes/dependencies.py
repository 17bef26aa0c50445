"""What the routes share: finding the detector, and documenting errors and tokens."""

from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from fastapi.security import HTTPBearer

from latentwatch.errors import listing
from latentwatch_service.api import schemas
from latentwatch_service.detector.detector import Detector
from latentwatch_service.worker.supervisor import Supervisor


def supervisors(request: Request) -> Mapping[str, Supervisor]:
    """The supervisor of each detector, by its name."""
    by_name: Mapping[str, Supervisor] = request.scope["supervisors"]
    return by_name


def find_detector(request: Request) -> Detector:
    served, query = supervisors(request), request.scope["query_string"]
    name = dict(parse_qsl(query.decode("latin-1"), True)).get("detector") if query else None
    if name is None and len(served) == 1:
        return next(iter(served.values())).detector
    if name is not None and name in served:
        return served[name].detector
    names = listing(list(served), 20)
    if name is None:
        raise HTTPException(400, f"several detectors are served; add ?detector= one of {names}")
    raise HTTPException(404, f"no detector has that name; this service has {names}")


async def named_detector(
    request: Request,
    detector: Annotated[str | None, Query(description="Needed if several are served")] = None,
) -> Detector:
    return find_detector(request)


NamedDetector = Annotated[Detector, Depends(named_detector)]
After = Annotated[
    str | None,
    Query(pattern=r"^[0-9]{1,19}(-[0-9]{1,19})?$", description="Without it, the newest entries"),
]
Limit = Annotated[int, Query(ge=1, le=1000)]


def error_docs(meanings: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": schemas.Error, "description": why} for code, why in meanings.items()}


_ERRORS = error_docs(
    {
        400: "Several detectors are served, and none was named",
        401: "The token is missing or wrong",
        403: "The Origin or the Host is foreign",
        404: "No such detector",
        413: "Past a limit on size",
        415: "An encoding other than gzip",
        422: "The input cannot be used",
        503: "Redis is unreachable or full, or too many large bodies are in flight",
    }
)

_NO_FIELDS = (b"", b"{}", b"null")

# `Authenticator` checks the tokens. These two only show them in OpenAPI.
_API_TOKEN = Depends(HTTPBearer(scheme_name="API token", auto_error=False))
_ADMIN_TOKEN = Depends(HTTPBearer(scheme_name="Admin token", auto_error=False))


def api_router(tag: str, *documented: Any) -> APIRouter:
    dependencies = [_API_TOKEN, *map(Depends, documented)]
    return APIRouter(prefix="/v1", tags=[tag], responses=_ERRORS, dependencies=dependencies)


def admin_router(tag: str) -> APIRouter:
    dependencies = [_ADMIN_TOKEN, Depends(_refuse_unknown_input)]
    return APIRouter(prefix="/v1/admin", tags=[tag], responses=_ERRORS, dependencies=dependencies)


async def _refuse_unknown_input(request: Request) -> None:
    """An ignored `asset` would turn a change for one machine into a change for the fleet."""
    path = request.app.openapi()["paths"][request.scope["route"].path_format]
    operation = path[request.method.lower()]
    known = [x["name"] for x in operation.get("parameters", ()) if x["in"] == "query"]
    if unknown := [name[:50] for name in request.query_params if name not in known]:
        raise HTTPException(
            422, f"this route has no parameter {listing(unknown)}; it takes {listing(known)}"
        )
    if "requestBody" not in operation and (await request.body()).strip() not in _NO_FIELDS:
        raise HTTPException(422, f"this route takes no body; its parameters are {listing(known)}")


def caller(request: Request) -> str:
    """The client's address, for the audit trail."""
    return request.client.host if request.client else "unknown"
