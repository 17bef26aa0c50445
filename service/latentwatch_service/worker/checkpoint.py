"""A partition's per-asset state, as a list of chunks in which later ones override earlier ones.

About once a second, a commit adds a chunk with the assets that have changed. When the list has
grown to twice the size of the state, a snapshot replaces it. So the bytes that are written follow
the changes, and no chunk grows with the number of assets.
"""

from collections.abc import Collection, Sequence

import msgspec

from latentwatch_service.storage.partition import Output
from latentwatch_service.storage.settings import Settings
from latentwatch_service.worker.pipeline import PartitionPipeline

MAX_CHUNK_ASSETS = 1000
CHUNKS_OF_FULL_STATE = 32  # at least, for a model with so many sensors that it has few slots
CHUNK_COST = 16  # the time to load an empty chunk, in assets


class Chunk(msgspec.Struct):
    settings: Settings  # in force when it was written
    histories: dict[str, bytes]  # by model, the active one first
    incidents: bytes
    evicted: list[str] = []


def encode(
    pipeline: PartitionPipeline, assets: Collection[str], evicted: Sequence[str] = ()
) -> bytes:
    histories = {model: history.to_bytes(assets) for model, history in pipeline.histories.items()}
    incidents = pipeline.tracker.to_bytes(assets)
    return msgspec.msgpack.encode(Chunk(pipeline.loaded.settings, histories, incidents, [*evicted]))


def decode(content: bytes) -> Chunk:
    return msgspec.msgpack.decode(content, type=Chunk)


def load(pipeline: PartitionPipeline, chunk: Chunk) -> set[str]:
    """Returns the assets that it held."""
    assets = set(pipeline.tracker.load(chunk.incidents))
    of_active_model = next(iter(chunk.histories.values()))
    for model, history in pipeline.histories.items():
        assets.update(history.load(chunk.histories.get(model, of_active_model)))
    return assets


class Checkpointer:
    def __init__(self, pipeline: PartitionPipeline) -> None:
        self.pipeline = pipeline
        self.saved_models: list[str] | None = None  # those of the chunks; None forces a snapshot
        self._listed = 0  # the size of the list, in assets
        self._evicted: set[str] = set()

    def load(self, chunk: Chunk) -> None:
        assets = load(self.pipeline, chunk)
        self._evicted.update(chunk.evicted)
        self._evicted -= assets
        self._listed += len(assets) + len(chunk.evicted) + CHUNK_COST

    def finish_loading(self) -> None:
        if self._evicted:
            self.pipeline.keep_assets(lambda asset: asset not in self._evicted)
        self.pipeline.configure(self.pipeline.loaded)  # drops the arrays of models that are gone
        self._evicted = set()

    def save(self, output: Output) -> None:
        """Add the changes since the last call to an output, which must then be committed."""
        pipeline, models = self.pipeline, list(self.pipeline.histories)
        assets, evicted = list(filter(pipeline.knows, pipeline.changed)), list(pipeline.evicted)
        pipeline.changed, pipeline.evicted = set(), set()
        self._listed += len(assets) + len(evicted) + CHUNK_COST
        is_long = self._listed > 2 * len(pipeline.tracker.history) + 4 * CHUNK_COST
        if is_long or models != self.saved_models:
            assets, evicted, output.is_snapshot = pipeline.assets(), [], True
            self._listed, self.saved_models = len(assets), models
        slots = pipeline.loaded.model.aligner.max_assets
        size = max(1, min(MAX_CHUNK_ASSETS, slots // CHUNKS_OF_FULL_STATE))
        output.checkpoint = [
            *(encode(pipeline, (), evicted[x : x + size]) for x in range(0, len(evicted), size)),
            *(encode(pipeline, assets[x : x + size]) for x in range(0, len(assets) or 1, size)),
        ]
