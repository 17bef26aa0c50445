"""The two routes that carry records: `/v1/records` and `/v1/score`.

One clean record, the commonest request, gets no batch of its own: it is decoded, and joins the
others that arrive with it.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from starlette.exceptions import HTTPException

from latentwatch.batch import Batch
from latentwatch.model.model import Scores
from latentwatch.model.state import History
from latentwatch.streams.append import Idempotency
from latentwatch_service.api.auth import Headers
from latentwatch_service.api.batcher import Batcher
from latentwatch_service.api.body import ARROW, read_body
from latentwatch_service.api.replies import (
    ARROW_FIELDS,
    REFUSALS,
    RETRY_SOON,
    Json,
    Reply,
    encode,
    listed,
    verdicts,
)
from latentwatch_service.service import Served
from latentwatch_service.storage.store import Receipt

SMALL_VALUES = 10_000  # with more, sharing a run of the model gains nothing
LARGE_VALUES = 500_000  # more are scored in a thread, so that other requests go on


class Bulk:
    """Bound to what is active when it is made, so all the batches that it gathers agree."""

    def __init__(self, served: Served, max_backlog: int) -> None:
        self.active = served.detector.active
        self._detector, self._metrics = served.detector, served.metrics
        self._max_backlog = max_backlog
        self._storing, self._scoring = Batcher(self._store_batches), Batcher(self._score_batches)
        self._storing_lone = Batcher(self._store_lone_records)
        self._scoring_lone = Batcher(self._score_lone_records)

    def store(self, body: bytes, headers: Headers) -> asyncio.Future[Reply]:
        key = headers.get(b"idempotency-key")
        if not key and (record := self.active.reader.decode_one(body)):
            return self._storing_lone.submit(record)
        return asyncio.create_task(self._store_body(body, key))

    def score(self, body: bytes, headers: Headers) -> asyncio.Future[Reply]:
        if record := self.active.reader.decode_one(body):
            return self._scoring_lone.submit(record)
        return asyncio.create_task(self._score_body(body))

    async def _store_body(self, body: bytes, key: bytes | None) -> Reply:
        batch = await read_body(body, self.active.reader)
        usable, paused = batch.usable(), {}
        if usable and key:
            once = Idempotency(key, hashlib.sha256(body).hexdigest()[:32])
            paused = await self._append(usable, requests=1, once=once)
        elif usable:
            paused = await self._storing.submit(usable)
        reply = {"accepted": len(usable), "rejected": (), **paused}
        return self._conclude(202, reply, batch, batch.missing(self.active.model.sensors))

    async def _store_batches(self, batches: Sequence[Batch]) -> list[Json]:
        return [await self._append(Batch.concatenate(batches), len(batches))] * len(batches)

    async def _store_lone_records(self, records: Sequence[Any]) -> list[Reply]:
        paused = await self._append(self.active.reader.batch_of(records), len(records))
        return [Reply(202, encode({"accepted": 1, "rejected": (), **paused}))] * len(records)

    async def _append(self, batch: Batch, requests: int, once: Idempotency | None = None) -> Json:
        """Returns what the replies must add: the group that holds up scoring, if one does."""
        detector, sensors = self._detector, self.active.model.sensors
        try:
            while True:
                partitions = detector.active.settings.partitions
                receipt = await detector.store.append(
                    batch, sensors, partitions, self._max_backlog, once
                )
                if receipt.outcome != "repartitioned":
                    break
                await detector.refresh()
            _check(receipt)
        except REFUSALS:
            self._metrics.counts["requests_refused"] += requests
            raise
        self._metrics.counts["records_accepted"] += len(batch)
        return {"paused_by": receipt.paused_by} if receipt.paused_by else {}

    async def _score_body(self, body: bytes) -> Reply:
        batch = await read_body(body, self.active.reader)
        missing = batch.missing(self.active.model.sensors)
        self._metrics.count_missing(missing)
        if body.startswith(ARROW):
            from latentwatch_service.api.arrow import write_scores

            self._metrics.counts["records_rejected"] += len(batch.rejected)
            return Reply(200, write_scores(await self._score_apart([batch])), ARROW_FIELDS)
        if batch.values.size < SMALL_VALUES:
            reply = await self._scoring.submit(batch)
        else:
            [reply] = await self._score_batches([batch])
        return self._conclude(200, reply, batch, missing)

    async def _score_batches(self, batches: Sequence[Batch]) -> list[Json]:
        return verdicts(await self._score_apart(batches), list(map(len, batches)))

    async def _score_lone_records(self, records: Sequence[Any]) -> list[Reply]:
        scores = await self._score(self.active.reader.batch_of(records), None)
        return [Reply(200, encode(own)) for own in verdicts(scores, [1] * len(records))]

    async def _score_apart(self, batches: Sequence[Batch]) -> Scores:
        """Each batch has only its own history."""
        whole, model = Batch.concatenate(batches), self.active.model
        fleet = model.manifest.conditioning.fleet
        if model.scorer.has_history and (assets := _assets_apart(batches, fleet)):
            whole = replace(whole, meta={**whole.meta, "asset": assets})
            return await self._score(whole, History())
        return await self._score(whole, None)

    async def _score(self, batch: Batch, history: History | None) -> Scores:
        model, threshold = self.active.model, self.active.threshold
        with self._metrics.inference(len(batch)):
            if batch.values.size < LARGE_VALUES:
                scores = model.score_batch(batch, threshold, history)
            else:
                scores = await asyncio.to_thread(model.score_batch, batch, threshold, history)
        self._metrics.counts["records_answered"] += len(batch) - len(batch.rejected)
        return scores

    def _conclude(
        self, status: int, reply: Json, batch: Batch, missing: dict[int, list[str]]
    ) -> Reply:
        if missing:
            reply["missing"] = [{"index": row, "sensors": names} for row, names in missing.items()]
        if batch.rejected:
            self._metrics.counts["records_rejected"] += len(batch.rejected)
            reply["rejected"] = listed(batch.rejected)
            if len(batch.rejected) == len(batch):
                status, reply["detail"] = 422, f"no record is usable: {batch.rejected[0]}"
        return Reply(status, encode(reply))


def _assets_apart(batches: Sequence[Batch], fleet: bool) -> list[str] | None:
    """The assets, under names that no two batches share.

    None if no asset comes twice in a batch, for then no record has any history.
    """
    assets = [batch.assets() for batch in batches]
    if all(len(set(own)) == len(own) for own in assets):
        return None
    if len(assets) == 1:
        return assets[0]
    return [
        f"{number} {asset}" if asset or not fleet else ""
        for number, own in enumerate(assets)
        for asset in own
    ]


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
