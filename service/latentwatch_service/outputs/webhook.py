"""Deliver incidents to a webhook, signed as the Standard Webhooks specification says.

It follows the stream with a cursor of its own. A consumer group would hold up scoring.
"""

import asyncio
import base64
import binascii
import hmac
import logging
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import urlsplit

import msgspec

from latentwatch.errors import LatentwatchError
from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch_service.detector.detector import Detector

log = logging.getLogger("latentwatch")

GIVE_UP_SECONDS = 86_400
LONGEST_PAUSE = 300.0
POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Webhook:
    url: str = field(repr=False)  # it often holds a secret
    key: bytes = field(repr=False)

    @classmethod
    def of(cls, url: str, secret: str) -> "Webhook":
        if not url.startswith(("http://", "https://")) or not urlsplit(url).hostname:
            raise LatentwatchError("--webhook must be an http:// or https:// address")
        try:
            return cls(url, base64.b64decode(secret.removeprefix("whsec_"), validate=True))
        except binascii.Error:
            raise LatentwatchError("--webhook-secret must be whsec_ and then base64") from None

    def headers(self, message_id: str, body: bytes) -> dict[str, str]:
        now = str(int(time.time()))
        signature = hmac.digest(self.key, f"{message_id}.{now}.".encode() + body, "sha256")
        return {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }


async def deliver(webhook: Webhook, detector: Detector) -> None:
    """In order, and at least once."""
    import httpx

    async def accepted(message_id: str, body: bytes) -> bool:
        try:
            async with http.stream(
                "POST", webhook.url, content=body, headers=webhook.headers(message_id, body)
            ) as reply:
                problem = "" if reply.is_success else f"it answered {reply.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            problem = type(error).__name__
        if problem:
            log.warning("%s: the webhook failed: %s", detector.name, problem)
        (detector.metrics.delivery_failures if problem else detector.metrics.deliveries).inc()
        return not problem

    store = detector.store
    async with httpx.AsyncClient(timeout=15) as http:
        while True:
            try:
                page = await store.page(store.keys.incidents, await store.webhook_cursor(), 100)
                for entry_id, entry in page:
                    written, pause = int(entry_id.partition("-")[0]) / 1000, 1.0
                    incident = msgspec.json.decode(entry) | {"detector": detector.name}
                    message = {"type": f"incident.{incident['state']}", "data": incident}
                    body = msgspec.json.encode(
                        message | {"timestamp": datetime.fromtimestamp(written, UTC)}
                    )
                    while not await accepted(incident["event_id"], body):
                        if time.time() > written + GIVE_UP_SECONDS:
                            log.error("%s: the webhook never took %s", detector.name, entry_id)
                            break
                        await asyncio.sleep(pause)
                        pause = min(2 * pause, LONGEST_PAUSE)
                    await store.move_webhook_cursor(entry_id)
            except REDIS_ERRORS:
                page = []  # the supervisor reports it
            await asyncio.sleep(0 if page else POLL_SECONDS)
