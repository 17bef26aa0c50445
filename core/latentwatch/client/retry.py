"""Retry transient failures, with exponential backoff and jitter."""

import random
import secrets
import time
from collections.abc import Callable
from typing import TypeVar

from latentwatch.errors import LatentwatchError

Result = TypeVar("Result")


class TransientError(LatentwatchError):
    pass


def new_idempotency_key() -> str:
    return secrets.token_hex(16)


def retry(attempt: Callable[[], Result], seconds: float) -> Result:
    deadline, pause = time.monotonic() + seconds, 0.05
    while True:
        try:
            return attempt()
        except TransientError:
            if time.monotonic() + pause > deadline:
                raise
        time.sleep(pause * random.uniform(0.5, 1))
        pause = min(2 * pause, 1.0)
