"""The record routes as OpenAPI shows them. `Front` answers them, so these never run."""

from typing import Annotated

from fastapi import APIRouter, Header

from latentwatch_service.api import schemas
from latentwatch_service.api.routes.dependencies import BODIES, One, api_router, problems
from latentwatch_service.service import Service


def describe(service: Service) -> APIRouter:
    router = api_router("records")
    body = schemas.records_body(next(iter(service.served.values())).detector.active.model)
    busy = BODIES | problems({409: "The key was used for another body", 429: "The backlog is full"})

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
        """Answers once Redis holds the records. A retry with the same key stores nothing twice.

        Besides JSON, both routes take JSON Lines, CSV, Arrow streams and Telegraf's JSON.
        """

    @router.post("/score", response_model=schemas.Scored, responses=BODIES, openapi_extra=body)
    async def score_records(_: One) -> None:
        """Scores the records at once, and stores nothing. Arrow in gives Arrow out."""

    return router
