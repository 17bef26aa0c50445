"""Send dead letters again, once the active model can score them."""

import msgspec

from latentwatch.errors import LatentwatchError
from latentwatch.formats.records import combine
from latentwatch.streams.keys import partition_of
from latentwatch_service.detector.detector import Detector

PAGE = 100


async def resend(detector: Detector) -> tuple[int, int]:
    """How many went back to the input, and how many stay because they would only fail again."""
    store, resent, kept, after = detector.store, 0, 0, "0-0"
    newest = await store.page(store.keys.dead_letters, None, 1)
    while newest and (page := await store.page(store.keys.dead_letters, after, PAGE, newest[0][0])):
        for after, body in page:
            original = msgspec.json.decode(body)["original"].encode()
            partition = _destination(original, detector)
            if partition is None:
                kept += 1
            else:
                resent += await store.resend(after, original, partition)
    return resent, kept


def _destination(original: bytes, detector: Detector) -> int | None:
    reader = detector.active.reader
    try:
        batch = combine([reader.read(original)], reader.columns)
    except LatentwatchError:
        return None
    if batch.rejected or not batch:
        return None
    return partition_of(batch.assets()[0], detector.active.settings.partitions)
