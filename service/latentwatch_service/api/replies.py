"""The replies of the two record routes, and the reply to any error."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from fastapi import Response
from starlette.exceptions import HTTPException

from latentwatch.errors import LatentwatchError, TooLargeError
from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch_service.api.body import DecodedBodies
from latentwatch_service.detector.detector import Detector
from latentwatch_service.monitoring.redis_health import diagnose
from latentwatch_service.monitoring.remedies import Kind

EXPECTED_ERRORS = (HTTPException, LatentwatchError, *REDIS_ERRORS)
RETRY_SOON = {"Retry-After": "1"}

_encode = msgspec.json.Encoder().encode  # NaN becomes null


def json_response(content: object, status: int = 200) -> Response:
    return Response(_encode(content), status, media_type="application/json")


def error_response(error: Exception) -> Response:
    """For any of `EXPECTED_ERRORS`."""
    if isinstance(error, LatentwatchError):
        error = HTTPException(413 if isinstance(error, TooLargeError) else 422, str(error))
    elif not isinstance(error, HTTPException):
        detail = f"{diagnose(error)[1]}; try again, with the same Idempotency-Key"
        error = HTTPException(503, detail, RETRY_SOON)
    response = json_response({"detail": error.detail}, error.status_code)
    response.headers.update(error.headers or {})
    return response


def count_rejected(detector: Detector, rejected: Mapping[int, str]) -> None:
    if rejected:
        detector.metrics.rejected.inc(len(rejected))
        text = f"record(s) were rejected; the last: {rejected[max(rejected)]}"
        detector.problems.count(Kind.records_rejected, len(rejected), text)


def record_responses(
    decoded: DecodedBodies,
    sensors: Sequence[str],
    status: int,
    content_for: Callable[[slice, int], dict[str, Any]],
) -> list[Response]:
    """A reply for each body. `content_for` is given its rows, and how many of them are usable."""
    rejected, missing = decoded.batch.rejected, decoded.batch.missing(sensors)

    def respond(number: int, start: int, stop: int) -> Response:
        rows = range(start, stop) if rejected or missing else ()
        rejections = [{"index": x - start, "reason": rejected[x]} for x in rows if x in rejected]
        content = content_for(slice(start, stop), stop - start - len(rejections))
        content["rejected"] = rejections
        if gaps := [{"index": x - start, "sensors": missing[x]} for x in rows if x in missing]:
            content["missing"] = gaps
        if number in decoded.skipped:
            content["skipped"] = decoded.skipped[number]
        if rejections and len(rejections) == stop - start:
            content["detail"] = f"no record is usable: {rejected[start]}"
        return json_response(content, 422 if "detail" in content else status)

    return [
        error_response(decoded.errors[number])
        if number in decoded.errors
        else respond(number, *bounds)
        for number, bounds in enumerate(decoded.bounds)
    ]
