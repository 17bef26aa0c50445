"""Other models, made from the shipped one with no training."""

import msgspec
import onnx

from latentwatch import Model
from latentwatch.model.manifest import BLANK_CHECKSUM, CHECKSUM_KEY, MANIFEST_KEY, seal
from tests.rig import PUMPS


def variant(**changes):
    """The content of a model file whose manifest differs in these fields."""
    graph, manifest = onnx.load(PUMPS), Model.load(PUMPS, "cpu").manifest
    text = msgspec.json.encode(msgspec.structs.replace(manifest, **changes)).decode()
    onnx.helper.set_model_props(graph, {MANIFEST_KEY: text, CHECKSUM_KEY: BLANK_CHECKSUM})
    return seal(graph.SerializeToString())
