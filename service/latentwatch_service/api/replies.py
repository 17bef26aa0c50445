"""What the record routes answer, and how any refusal is worded."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgspec
from starlette.exceptions import HTTPException

from latentwatch.errors import LatentwatchError, TooLargeError
from latentwatch.model.model import Scores
from latentwatch.streams.connect import REDIS_ERRORS

Fields = tuple[tuple[bytes, bytes], ...]
Json = dict[str, Any]

REFUSALS = (HTTPException, LatentwatchError, *REDIS_ERRORS)
RETRY_SOON = {"Retry-After": "1"}
JSON_FIELDS: Fields = ((b"content-type", b"application/json"),)
ARROW_FIELDS: Fields = ((b"content-type", b"application/vnd.apache.arrow.stream"),)

encode = msgspec.json.Encoder().encode  # NaN becomes null


class Reply(NamedTuple):
    status: int
    content: bytes
    fields: Fields = JSON_FIELDS


def verdicts(scores: Scores, counts: Sequence[int]) -> list[Json]:
    """One for each of the requests that were scored together."""
    score, error = scores.score.tolist(), scores.reconstruction_error.tolist()
    is_anomaly, threshold = scores.is_anomaly.tolist(), scores.threshold
    for row in scores.rejected:
        is_anomaly[row] = None
    return [
        {
            "threshold": threshold,
            "score": score[start:stop],
            "reconstruction_error": error[start:stop],
            "is_anomaly": is_anomaly[start:stop],
            "rejected": (),
        }
        for start, stop in pairwise(accumulate(counts, initial=0))
    ]


def listed(rejected: Mapping[int, str]) -> list[Json]:
    return [{"index": row, "reason": rejected[row]} for row in sorted(rejected)]


def refusal(error: Exception) -> Reply:
    """For any of `REFUSALS`."""
    if isinstance(error, LatentwatchError):
        error = HTTPException(413 if isinstance(error, TooLargeError) else 422, str(error))
    elif not isinstance(error, HTTPException):
        detail = f"Redis is unreachable or full ({error}); try again, with the same Idempotency-Key"
        error = HTTPException(503, detail, RETRY_SOON)
    fields = [(name.encode(), value.encode()) for name, value in (error.headers or {}).items()]
    return Reply(error.status_code, encode({"detail": error.detail}), (*JSON_FIELDS, *fields))
