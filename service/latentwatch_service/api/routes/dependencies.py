"""What the routes share: the detector that is meant, and how errors and tokens are documented."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request
from fastapi.security import HTTPBearer

from latentwatch_service.api import schemas
from latentwatch_service.service import Served, Service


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


def problems(meanings: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": schemas.Problem, "description": why} for code, why in meanings.items()}


_COMMON = problems(
    {
        400: "Several detectors are served, and none was named",
        401: "The token is missing or wrong",
        403: "The Origin or the Host is foreign",
        404: "No such detector",
        422: "The input cannot be used",
        503: "Redis is unreachable or full",
    }
)

# The guard checks the tokens. These two only show them in OpenAPI.
API_TOKEN = Depends(HTTPBearer(scheme_name="API token", auto_error=False))
_ADMIN_TOKEN = Depends(HTTPBearer(scheme_name="Admin token", auto_error=False))
BODIES = problems({413: "Past a limit on size", 415: "An encoding other than gzip"})


def api_router(tag: str) -> APIRouter:
    return APIRouter(prefix="/v1", tags=[tag], responses=_COMMON, dependencies=[API_TOKEN])


def admin_router(tag: str) -> APIRouter:
    responses = _COMMON | BODIES
    return APIRouter(
        prefix="/v1/admin", tags=[tag], responses=responses, dependencies=[_ADMIN_TOKEN]
    )


def caller(request: Request) -> str:
    """For the audit trail."""
    return request.client.host if request.client else "unknown"
