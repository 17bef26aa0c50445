"""Write a network, its normalisation and its manifest as one ONNX file, and check it."""

import logging
import warnings

import msgspec
import numpy as np
import onnx
import torch
from torch import Tensor, nn

from latentwatch.batch import Floats
from latentwatch.errors import LatentwatchError
from latentwatch.manifest import BLANK_CHECKSUM, CHECKSUM_KEY, MANIFEST_KEY, Manifest, seal
from latentwatch.model import Model
from latentwatch_training.networks import error

OPSET = 20


class Scorer(nn.Module):
    """Raw readings in; each record's error, and its reconstruction in scaled units, out."""

    centre: Tensor
    gain: Tensor

    def __init__(self, network: nn.Module, centre: Floats, scale: Floats, loss: str) -> None:
        super().__init__()
        self.network, self.loss = network, loss
        self.register_buffer("centre", torch.from_numpy(centre))
        self.register_buffer("gain", torch.from_numpy(1 / scale))

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        scaled = ((values - self.centre) * self.gain).float()  # float64 until it is centred
        reconstruction = self.network(scaled)
        return error(reconstruction - scaled, self.loss), reconstruction


def to_graph(scorer: Scorer) -> onnx.ModelProto:
    example = scorer.centre.repeat(2, 1)  # an example of one row can fix the batch size
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists optional packages
    with warnings.catch_warnings(action="ignore"):  # about torch's own internals
        program = torch.onnx.export(
            scorer.eval(),
            (example,),
            input_names=["values"],
            output_names=["reconstruction_error", "reconstruction"],
            dynamic_shapes=({0: torch.export.Dim("records")},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    proto: onnx.ModelProto = program.model_proto
    graph = proto.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output):
        part.ClearField("metadata_props")  # stack traces, with this machine's paths
    return proto


def to_model(graph: onnx.ModelProto, manifest: Manifest) -> Model:
    metadata = {MANIFEST_KEY: msgspec.json.encode(manifest).decode(), CHECKSUM_KEY: BLANK_CHECKSUM}
    onnx.helper.set_model_props(graph, metadata)
    return Model(seal(graph.SerializeToString()), "cpu")


def check(model: Model, scorer: Scorer, values: Floats) -> None:
    """Compare with torch, on one row, an odd number and many."""
    for rows in (values[:1], values[:7], values[:2000]):
        with torch.no_grad():
            expected = scorer(torch.from_numpy(rows))[0].numpy()
        # Roots, since rounding is a fixed share of the readings and not of a tiny residual.
        if not np.allclose(np.sqrt(model.errors(rows)), np.sqrt(expected), rtol=1e-3, atol=1e-3):
            raise LatentwatchError(
                "the exported model's scores differ from torch's, so it was not written; "
                "check the installed versions of torch, onnx and onnxruntime"
            )
