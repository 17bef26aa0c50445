"""The two routes that carry records: `/v1/records` and `/v1/score`."""

import asyncio
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from starlette.exceptions import HTTPException

from latentwatch.append import Idempotency
from latentwatch.batch import Batch
from latentwatch.history import History
from latentwatch.model import Scores
from latentwatch.redis_clients import REDIS_ERRORS
from latentwatch_service.bodies import ARROW, read_body
from latentwatch_service.gather import Gatherer
from latentwatch_service.guard import Headers
from latentwatch_service.service import Served
from latentwatch_service.store import Receipt

Reply = tuple[int, dict[str, Any] | bytes]  # JSON, or else Arrow

LARGE_VALUES = 500_000  # more are scored in a thread, so that other requests go on
RETRY_SOON = {"Retry-After": "1"}


class Bulk:
    """Bound to what is active when it is made, so all the batches that it gathers agree."""

    def __init__(self, served: Served, max_backlog: int) -> None:
        self.active = served.detector.active
        self._detector, self._meters = served.detector, served.meters
        self._max_backlog = max_backlog
        self._storing = Gatherer(self._store_together)
        self._lone_records: list[Any] = []
        self._answers: list[Callable[[object | None], None]] = []
        self._scoring = Gatherer(self._score_together)

    async def records(self, body: bytes, headers: Headers) -> Reply:
        batch = await read_body(body, self.active.reader)
        usable = batch.usable()
        reply = {"accepted": len(usable), "rejected": _listed(batch.rejected)}
        if usable:
            try:
                receipt = await self._store(usable, body, headers.get(b"idempotency-key"))
                _check(receipt)
            except (HTTPException, *REDIS_ERRORS):
                self._meters.counts["requests_refused"] += 1
                raise
            self._meters.counts["records_accepted"] += len(usable)
            if receipt.paused_by:
                reply["paused_by"] = receipt.paused_by
        return self._conclude(202, reply, batch)

    async def score(self, body: bytes, headers: Headers) -> Reply:
        batch = await read_body(body, self.active.reader)
        if not body.startswith(ARROW):
            if batch.values.size < LARGE_VALUES:
                return self._conclude(200, await self._scoring.submit(batch), batch)
            return self._conclude(200, (await self._score_together([batch]))[0], batch)
        from latentwatch_service.arrow import write_scores

        scores = await self._scores([batch])
        self._meters.counts["records_rejected"] += len(batch.rejected)
        self._meters.count_missing(scores.missing)
        return 200, write_scores(scores)

    def score_alone(self, body: bytes, answer: Callable[[object | None], None]) -> bool:
        """If this is one clean record, `answer` gets the reply soon, or None after a failure."""
        record = self.active.reader.decode_one(body)
        if record is None:
            return False
        if not self._lone_records:
            asyncio.get_running_loop().call_soon(self._answer_lone_records)
        self._lone_records.append(record)
        self._answers.append(answer)
        return True

    def _answer_lone_records(self) -> None:
        records, answers, self._lone_records, self._answers = (
            self._lone_records,
            self._answers,
            [],
            [],
        )
        replies: Sequence[object | None] = [None] * len(records)
        try:
            with self._meters.inference(len(records)):
                scores = self.active.model.score_batch(
                    self.active.reader.batch_of(records), self.active.threshold, None
                )
            self._meters.counts["records_answered"] += len(records)
            replies = _replies(scores, [1] * len(records))
        finally:
            for answer, reply in zip(answers, replies, strict=True):
                answer(reply)

    def _conclude(self, status: int, reply: dict[str, Any], batch: Batch) -> Reply:
        if missing := batch.missing(self.active.model.sensors):
            reply["missing"] = [{"index": row, "sensors": names} for row, names in missing.items()]
            if status == 200:  # those that are stored are counted when they are scored
                self._meters.count_missing(missing)
        if not batch.rejected:
            return status, reply
        self._meters.counts["records_rejected"] += len(batch.rejected)
        if len(batch.rejected) < len(batch):
            return status, reply
        return 422, {"detail": f"no record is usable: {batch.rejected[0]}", **reply}

    async def _store(self, batch: Batch, body: bytes, key: bytes | None) -> Receipt:
        if not key:
            return await self._storing.submit(batch)
        return await self._ingest(batch, Idempotency(key, hashlib.sha256(body).hexdigest()[:32]))

    async def _store_together(self, batches: Sequence[Batch]) -> list[Receipt]:
        return [await self._ingest(Batch.concatenate(batches))] * len(batches)

    async def _ingest(self, batch: Batch, once: Idempotency | None = None) -> Receipt:
        detector, sensors = self._detector, self.active.model.sensors
        while True:
            partitions = detector.active.settings.partitions
            receipt = await detector.store.append(
                batch, sensors, partitions, self._max_backlog, once
            )
            if receipt.outcome != "repartitioned":
                return receipt
            await detector.refresh()

    async def _scores(self, batches: Sequence[Batch]) -> Scores:
        whole, history = Batch.concatenate(batches), None
        model, threshold = self.active.model, self.active.threshold
        fleet = model.manifest.conditioning.fleet
        if model.scorer.has_history and (assets := _assets_apart(batches, fleet)):
            whole, history = replace(whole, meta={**whole.meta, "asset": assets}), History()
        with self._meters.inference(len(whole)):
            if whole.values.size < LARGE_VALUES:
                scores = model.score_batch(whole, threshold, history)
            else:
                scores = await asyncio.to_thread(model.score_batch, whole, threshold, history)
        self._meters.counts["records_answered"] += len(whole) - len(whole.rejected)
        return scores

    async def _score_together(self, batches: Sequence[Batch]) -> list[dict[str, Any]]:
        replies = _replies(await self._scores(batches), list(map(len, batches)))
        for reply, batch in zip(replies, batches, strict=True):
            for row in batch.rejected:
                reply["is_anomaly"][row] = None
            reply["rejected"] = _listed(batch.rejected)
        return replies


def _replies(scores: Scores, counts: Sequence[int]) -> list[dict[str, Any]]:
    """A reply for each request. NaN becomes null in JSON."""
    score, error = scores.score.tolist(), scores.reconstruction_error.tolist()
    is_anomaly, threshold = scores.is_anomaly.tolist(), scores.threshold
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


def _assets_apart(batches: Sequence[Batch], fleet: bool) -> list[str] | None:
    """A request has only its own history, so its assets get names of their own.

    None if no asset comes twice, for then no record has any history.
    """
    if all(len(batch.values) == 1 for batch in batches):
        return None
    assets = [batch.assets() for batch in batches]
    if all(len(set(own)) == len(own) for own in assets):
        return None
    return [
        f"{number} {asset}" if asset or not fleet else ""
        for number, own in enumerate(assets)
        for asset in own
    ]


def _listed(rejected: Mapping[int, str]) -> list[dict[str, object]]:
    return [{"index": row, "reason": rejected[row]} for row in sorted(rejected)] if rejected else []


def _check(receipt: Receipt) -> None:
    if receipt.outcome == "conflict":
        raise HTTPException(409, "this Idempotency-Key was used for another body; use a new key")
    if receipt.outcome == "full":
        cause = (
            f"scoring waits for consumer group {receipt.paused_by!r} to acknowledge its entries"
            if receipt.paused_by
            else "records arrive faster than they are scored"
        )
        raise HTTPException(
            429, f"nothing was stored, for the backlog is full: {cause}", RETRY_SOON
        )
