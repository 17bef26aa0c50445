"""The FastAPI application: the routes, the dashboard, and errors in one form."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from pydantic import ValidationError

from latentwatch.errors import LatentwatchError
from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch_service.api.replies import refusal
from latentwatch_service.api.routes import admin, models, monitoring, output, records
from latentwatch_service.service import Service
from latentwatch_service.worker.entries import MAX_BODY_BYTES

DASHBOARD = Path(__file__).parents[1] / "console"

_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"
}


def create_app(service: Service) -> FastAPI:
    app: FastAPI = FastAPIOffline(  # Swagger UI from this server, for plants with no internet
        title="latentwatch",
        summary="Real-time anomaly scoring for sensor data",
        version=version("latentwatch"),
        redoc_url=None,
        redirect_slashes=False,
        max_body_size=MAX_BODY_BYTES,
    )
    app.state.service = service
    routers = output.router, monitoring.router, monitoring.probes, admin.router, models.router
    for router in (records.describe(service), *routers):
        app.include_router(router)
    app.mount("/static", StaticFiles(directory=DASHBOARD))
    app.add_route("/", lambda _: FileResponse(DASHBOARD / "index.html", headers=_PAGE_HEADERS))
    for kind in (LatentwatchError, *REDIS_ERRORS):
        app.add_exception_handler(kind, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse_invalid)
    app.add_exception_handler(ValidationError, _refuse_invalid)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    status, content, fields = refusal(error)
    return Response(content, status, {name.decode(): value.decode() for name, value in fields})


async def _refuse_invalid(request: Request, error: Any) -> Response:
    """FastAPI's own answer echoes the input, and fails when that holds NaN."""
    first = error.errors()[0]
    place = "".join(f"{part}: " for part in first["loc"][-1:])
    return JSONResponse({"detail": place + first["msg"].removeprefix("Value error, ")}, 422)
