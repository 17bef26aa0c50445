"""Send dead letters again, once the active model can score them."""

from contextlib import suppress

import msgspec

from latentwatch.errors import LatentwatchError
from latentwatch.feeds.feeds import reject_partial
from latentwatch.formats.records import combine
from latentwatch.streams.keys import partition_of
from latentwatch_service.detector.detector import Detector, LoadedSettings
from latentwatch_service.storage import outputs

PAGE = 1000


class _Letter(msgspec.Struct):
    original: str


async def resend(detector: Detector) -> tuple[int, int]:
    """How many went back to the input, and how many stay because they would only fail again."""
    store, resent, kept, after = detector.store, 0, 0, "0-0"
    newest = await store.page(store.keys.dead_letters, None, 1)
    while newest and (page := await store.page(store.keys.dead_letters, after, PAGE, newest[0][0])):
        active, after = detector.active, page[-1][0]
        letters = await detector.request_threads.run(_scorable, page, active)
        resent += await outputs.resend(store, letters, active.settings.partitions)
        kept += len(page) - len(letters)
    return resent, kept


def _scorable(page: outputs.Page, active: LoadedSettings) -> list[tuple[str, bytes, int]]:
    """The id, original and partition of each letter that the model does not reject."""
    read = []
    for letter_id, body in page:
        original = msgspec.json.decode(body, type=_Letter).original.encode()
        with suppress(LatentwatchError):
            if len(records := active.reader.read(original)) == 1:
                read.append((letter_id, original, records))
    batch = combine([records for _, _, records in read], active.reader.columns)
    batch = reject_partial(batch, active.model.sensors)  # the rest of their rows is long gone
    return [
        (letter_id, original, partition_of(asset, active.settings.partitions))
        for row, ((letter_id, original, _), asset) in enumerate(
            zip(read, batch.assets(), strict=True)
        )
        if row not in batch.rejected
    ]
