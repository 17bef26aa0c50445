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
from latentwatch.model.auto_score import MAX_SCALED
from latentwatch.model.manifest import BLANK_CHECKSUM, CHECKSUM_KEY, MANIFEST_KEY, Manifest, seal
from latentwatch.model.model import Model
from latentwatch_training.data.splits import CONSTANT_SCALE, Splits
from latentwatch_training.networks.autoencoder import error
from latentwatch_training.networks.terms import AutoTerms

OPSET = 20
CHANGED = 30.0  # the deviation of a sensor that was constant in training, once it changes


class Exported(nn.Module):
    """The exported module: maps readings to the score's terms and the scaled reconstruction."""

    def __init__(
        self, network: nn.Module, splits: Splits, loss: str, terms: AutoTerms | None
    ) -> None:
        super().__init__()
        self.network, self.loss, self.terms = network, loss, terms
        self.optional_inputs = terms.inputs if terms else []
        self.centre = nn.Buffer(torch.from_numpy(splits.centre))
        self.gain = nn.Buffer(torch.from_numpy(1 / splits.scale))
        is_constant = (np.ptp(splits.calibration, axis=0) + np.ptp(splits.validation, axis=0)) == 0
        is_constant &= splits.scale <= CONSTANT_SCALE * np.maximum(np.abs(splits.centre), 1)
        self.bound = nn.Buffer(torch.tensor(np.where(is_constant, CHANGED, MAX_SCALED)).float())

    def forward(self, values: Tensor, others: list[Tensor]) -> dict[str, Tensor]:
        scaled = ((values - self.centre) * self.gain).float()  # float64 until it is centred
        reconstruction = self.network(scaled)
        outputs = {"reconstruction_error": error(reconstruction - scaled, self.loss)}
        if self.terms:
            bounded = torch.minimum(torch.maximum(scaled, -self.bound), self.bound)
            outputs |= self.terms(bounded, bounded - reconstruction, *others)
        return outputs | {"reconstruction": reconstruction}


def to_graph(module: Exported) -> onnx.ModelProto:
    values = module.centre.repeat(2, 1)  # an example of one row can fix the batch size
    example = values, [torch.zeros(values.shape) for _ in module.optional_inputs]
    records = {0: torch.export.Dim("records")}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists optional packages
    with warnings.catch_warnings(action="ignore"):  # about torch's own internals
        program = torch.onnx.export(
            module.eval(),
            example,
            input_names=["values", *module.optional_inputs],
            output_names=list(module(*example)),
            dynamic_shapes=(records, [records] * len(module.optional_inputs)),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    proto: onnx.ModelProto = program.model_proto
    graph = proto.graph
    graph.ClearField("value_info")  # it says that all inputs have the same number of rows
    for part in (graph, *graph.node, *graph.input, *graph.output):
        part.ClearField("metadata_props")  # stack traces, with this machine's paths
    for optional in graph.input[1:]:  # an initializer of the same name is an input's default
        optional.type.tensor_type.shape.dim[0].dim_param = f"{optional.name}_rows"
        zeros = np.zeros((1, values.shape[1]), np.float32)
        graph.initializer.append(onnx.numpy_helper.from_array(zeros, optional.name))
    return proto


def to_model(graph: onnx.ModelProto, manifest: Manifest) -> Model:
    metadata = {MANIFEST_KEY: msgspec.json.encode(manifest).decode(), CHECKSUM_KEY: BLANK_CHECKSUM}
    onnx.helper.set_model_props(graph, metadata)
    return Model(seal(graph.SerializeToString()), "cpu")


def check(model: Model, module: Exported, values: Floats) -> None:
    """Check that ONNX Runtime agrees with torch, at three batch sizes."""
    for rows in (values[:1], values[:7], values[:2000]):
        other = np.full(rows.shape, 0.1, np.float32)
        # Rounding may choose either of two nearest rows, and with uncertainty they would differ.
        others = {name: other * (name != "uncertainty") for name in module.optional_inputs}
        with torch.no_grad():
            outputs = module(torch.from_numpy(rows), list(map(torch.from_numpy, others.values())))
        terms = model.graph.run(model.graph.term_names, rows, others)
        actual, expected = list(terms.values()), [outputs[name].numpy() for name in terms]
        # Compare square roots: rounding error scales with the readings, not with the residuals.
        if not np.allclose(np.sqrt(actual), np.sqrt(expected), rtol=1e-3, atol=1e-2):
            raise LatentwatchError(
                "the exported model's scores differ from torch's, so it was not written; "
                "check the installed versions of torch, onnx and onnxruntime"
            )
