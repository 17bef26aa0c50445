"""Check for the problems that no single request or batch shows."""

import asyncio
import itertools
from contextlib import suppress

from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch_service.detector.detector import Detector
from latentwatch_service.monitoring import summaries
from latentwatch_service.monitoring.redis_health import check_redis
from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.storage import outputs

CHECK_SECONDS = 1.0
SLOW_CHECKS_EVERY = 5  # checks
MAX_BACKLOG_SECONDS = 30
MAX_GROUP_SECONDS, MAX_GROUP_SHARE = 600, 0.1  # unacknowledged; the share is of the output budget
STRAYS_AT_ONCE, STRAY_ROUNDS = 1000, 100
MISFIT_SHARE = 0.5  # of the records flagged, over at least half of the drift window


async def watch(detector: Detector) -> None:
    for number in itertools.count():
        await check_redis(detector.store, detector.problems)
        slow_checks = (_check_fit, _move_strays) if number % SLOW_CHECKS_EVERY == 0 else ()
        for check in (check_flow, *slow_checks):
            with suppress(*REDIS_ERRORS):  # which `check_redis` reports
                await check(detector)
        await detector.problems.sync()
        detector.problems.current()  # which logs the changes
        await asyncio.sleep(CHECK_SECONDS)


async def check_flow(detector: Detector) -> None:
    """Check that records are scored, and that consumer groups read the output."""
    store, problems = detector.store, detector.problems
    totals = await store.totals(detector.active.settings.partitions)
    paused = f"Scoring waits for consumer group {totals.paused_by!r} to acknowledge its entries"
    problems.replace(Kind.scoring_paused, {"": paused} if totals.paused_by else {})
    waits = f"{totals.backlog:,} records have waited up to {totals.backlog_age_seconds:,.0f} s"
    is_behind = totals.backlog_age_seconds > MAX_BACKLOG_SECONDS and not totals.paused_by
    problems.replace(Kind.falling_behind, {"": waits} if is_behind else {})
    stalled = {
        f"{group.stream} {group.name}": f"Consumer group {group.name!r} has not acknowledged "
        f"{group.waiting:,} entries of `{group.stream}`, for up to {group.waiting_seconds:,.0f} s"
        for group in await outputs.groups(store)
        if group.waiting_seconds > MAX_GROUP_SECONDS
        or group.waiting_bytes > MAX_GROUP_SHARE * store.output_budget
    }
    problems.replace(Kind.group_stalled, stalled)


async def _check_fit(detector: Detector) -> None:
    partitions = detector.active.settings.partitions
    recent = await detector.summaries(summaries.DRIFT_SECONDS)
    share = sum(x.flagged for x in recent) / max(sum(x.records for x in recent), 1)
    lasts = summaries.seconds_covered(recent, partitions) >= summaries.DRIFT_SECONDS / 2
    text = f"The model flags {share:.0%} of all recent records"
    detector.problems.replace(
        Kind.model_misfit, {"": text} if lasts and share > MISFIT_SHARE else {}
    )


async def _move_strays(detector: Detector) -> None:
    text = "entries were written to a stream beyond the detector's partitions, and have been moved"
    for _ in range(STRAY_ROUNDS):
        found = await detector.store.move_strays(STRAYS_AT_ONCE)
        detector.problems.count(Kind.stray_records, found, text)
        if found < STRAYS_AT_ONCE:
            return
