"""Post incidents to a webhook, as the Standard Webhooks specification says."""

import asyncio
import base64
import hmac
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import mktime_tz, parsedate_tz
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from latentwatch.errors import LatentwatchError
from latentwatch_service.detector.detector import Detector
from latentwatch_service.monitoring.metrics import Metrics
from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.outputs.delivery import Delivery
from latentwatch_service.outputs.target import Failure, Verdict
from latentwatch_service.storage.deliveries import Progress

if TYPE_CHECKING:
    import httpx

NAME = "webhook"
TIMEOUT_SECONDS = 15.0  # for the whole call, up to the reply's last header
CONNECT_SECONDS = 10.0
BODY_SECONDS = 0.1  # for the reply's body, which is read only to keep the connection
LONGEST_RETRY_AFTER = 3600.0


@dataclass
class Webhook:
    """The endpoint, which all detectors of a replica share."""

    url: str = field(repr=False)  # it often holds a secret
    key: bytes = field(repr=False)
    gone: Failure | None = None

    @classmethod
    def of(cls, url: str, secret: str) -> "Webhook":
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:  # its message may contain a part of the URL
            is_valid = False
        if not is_valid:
            raise LatentwatchError("--webhook must be an http:// or https:// address")
        try:
            return cls(url, base64.b64decode(secret.removeprefix("whsec_"), validate=True))
        except ValueError:
            raise LatentwatchError("--webhook-secret must be whsec_ and then base64") from None

    async def register(self, detector: Detector) -> None:
        """Call it before scoring starts, so that a new webhook misses no entry."""
        await Progress(detector.store, NAME).register()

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
    target = _Target(webhook, detector.metrics)
    try:
        await Delivery(target, detector).run()
    finally:
        await target.close()


class _Target:
    name, failing, dropped = NAME, Kind.webhook_failing, Kind.webhook_dropped

    def __init__(self, webhook: Webhook, metrics: Metrics) -> None:
        self._webhook, self._metrics = webhook, metrics
        self._http: httpx.AsyncClient | None = None

    @property
    def gone(self) -> Failure | None:
        return self._webhook.gone

    async def send(self, incident: dict[str, Any], written: float) -> Failure | None:
        failure = await self._post(incident, written)
        (self._metrics.delivery_failures if failure else self._metrics.deliveries).inc()
        return failure

    async def close(self) -> None:
        if self._http:
            await self._http.aclose()

    async def _post(self, incident: dict[str, Any], written: float) -> Failure | None:
        """Errors are named by their type alone, since their text may contain the URL."""
        import httpx

        try:
            timeout = httpx.Timeout(None, connect=CONNECT_SECONDS)
            self._http = self._http or httpx.AsyncClient(timeout=timeout)
        except Exception as error:
            cause = f"a proxy or certificate variable cannot be used ({type(error).__name__})"
            return Failure(Verdict.unavailable, cause)
        try:
            message = {"type": f"incident.{incident['state']}", "data": incident}
            body = msgspec.json.encode(
                message | {"timestamp": datetime.fromtimestamp(written, UTC)}
            )
            headers = self._webhook.headers(incident["event_id"], body)
            request = self._http.build_request(
                "POST", self._webhook.url, content=body, headers=headers
            )
            async with asyncio.timeout(TIMEOUT_SECONDS):
                reply = await self._http.send(request, stream=True)
        except TimeoutError:
            return Failure(Verdict.refused, f"it did not answer in {TIMEOUT_SECONDS:g} s")
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            return Failure(Verdict.unavailable, f"it cannot be reached ({type(error).__name__})")
        except Exception as error:  # such as a connection that it closed
            return Failure(Verdict.overloaded, f"the call failed ({type(error).__name__})")
        await _discard_body(reply)
        return None if reply.is_success else self._judge(reply)

    def _judge(self, reply: "httpx.Response") -> Failure:
        status, wait = reply.status_code, retry_after(reply.headers.get("retry-after", ""))
        if wait or status in (410, 429):
            verdict = Verdict.unavailable
        else:
            verdict = Verdict.overloaded if status in (502, 503, 504) else Verdict.refused
        failure = Failure(verdict, f"it answered {status}", wait)
        if status == 410:
            self._webhook.gone = failure
        return failure


def retry_after(header: str) -> float:
    """The seconds to wait, from a number of seconds or a date. 0 if it is neither."""
    seconds = 0.0
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(header)
        seconds = mktime_tz(date) - time.time() if date else int(header)
    return min(max(seconds, 0.0), LONGEST_RETRY_AFTER)


async def _discard_body(reply: "httpx.Response") -> None:
    with suppress(Exception):  # the status has decided already
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for _ in reply.aiter_raw():
                    pass
        finally:
            await reply.aclose()
