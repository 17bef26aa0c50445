"""Write a network, its normalisation and its manifest as one ONNX file, and check it."""

import logging
import warnings
from collections.abc import Mapping

import msgspec
import numpy as np
import onnx
import torch
from torch import Tensor, nn

from latentwatch.batch import Floats
from latentwatch.errors import LatentwatchError
from latentwatch.model.manifest import BLANK_CHECKSUM, CHECKSUM_KEY, MANIFEST_KEY, Manifest, seal
from latentwatch.model.model import Model
from latentwatch_training.data.splits import Splits
from latentwatch_training.networks.autoencoder import error

OPSET = 20


class Exported(nn.Module):
    """The exported module: maps readings to the score's terms and the scaled reconstruction."""

    def __init__(
        self, network: nn.Module, splits: Splits, loss: str, terms: Mapping[str, nn.Module]
    ) -> None:
        super().__init__()
        self.network, self.loss, self.terms = network, loss, nn.ModuleDict(terms)
        self.centre = nn.Buffer(torch.from_numpy(splits.centre))
        self.gain = nn.Buffer(torch.from_numpy(1 / splits.scale))

    def forward(self, values: Tensor) -> tuple[Tensor, ...]:
        scaled = ((values - self.centre) * self.gain).float()  # float64 until it is centred
        reconstruction = self.network(scaled)
        extra = [term(scaled) for term in self.terms.values()]
        return error(reconstruction - scaled, self.loss), *extra, reconstruction


def to_graph(module: Exported) -> onnx.ModelProto:
    example = module.centre.repeat(2, 1)  # an example of one row can fix the batch size
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists optional packages
    with warnings.catch_warnings(action="ignore"):  # about torch's own internals
        program = torch.onnx.export(
            module.eval(),
            (example,),
            input_names=["values"],
            output_names=["reconstruction_error", *module.terms, "reconstruction"],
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


def check(model: Model, module: Exported, values: Floats) -> None:
    """Check that ONNX Runtime agrees with torch, at three batch sizes."""
    for rows in (values[:1], values[:7], values[:2000]):
        with torch.no_grad():
            expected = torch.stack(module(torch.from_numpy(rows))[:-1]).numpy()
        # Compare square roots: rounding error scales with the readings, not with the residuals.
        actual = model.graph.terms(rows)
        if not np.allclose(np.sqrt(actual), np.sqrt(expected), rtol=1e-3, atol=1e-2):
            raise LatentwatchError(
                "the exported model's scores differ from torch's, so it was not written; "
                "check the installed versions of torch, onnx and onnxruntime"
            )
