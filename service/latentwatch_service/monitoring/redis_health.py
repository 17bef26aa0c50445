"""Find out whether Redis can be written, and if not, why."""

from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch_service.monitoring.problems import Problems
from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.storage.store import Store


def diagnose(error: Exception) -> tuple[Kind, str]:
    """The kind of problem that one of `REDIS_ERRORS` shows, and a sentence that names the cause."""
    return Kind.redis_unreachable, f"Redis is unreachable or full ({error})"


async def check_redis(store: Store, problems: Problems) -> str | None:
    """Raise or resolve the problems with Redis. Returns the cause, if records cannot be stored."""
    try:
        await store.redis.exists(store.keys.state)  # by key, so that a Cluster asks the right shard
    except REDIS_ERRORS as error:
        kind, cause = diagnose(error)
        problems.report(kind, cause)
        return cause
    problems.resolve(Kind.redis_unreachable)
    return None
