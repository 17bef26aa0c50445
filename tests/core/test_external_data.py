import onnx
import pytest
from onnx.external_data_helper import set_external_data

from latentwatch import LatentwatchError, Model
from tests.graphs import sealed
from tests.rig import PUMPS


def tensor_paths(message, path=()):
    """Each way from a model to a tensor in onnx.proto that takes no field twice."""
    for field in message.fields:
        if field.message_type is onnx.TensorProto.DESCRIPTOR:
            yield (*path, field)
        elif field.message_type and field not in path:
            yield from tensor_paths(field.message_type, (*path, field))


def test_a_model_cannot_read_a_file_in_the_working_folder(tmp_path, monkeypatch):
    proto = onnx.load(PUMPS)
    weights = max(proto.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    (tmp_path / "weights").write_bytes(weights.raw_data)
    set_external_data(weights, "weights")
    weights.ClearField("raw_data")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LatentwatchError, match="names external data"):
        Model(sealed(proto), "cpu")


def test_external_data_is_refused_wherever_a_tensor_can_be():
    paths = list(tensor_paths(onnx.ModelProto.DESCRIPTOR))
    assert len(paths) > 50
    for path in paths:
        part = proto = onnx.ModelProto()
        for field in path:
            part = getattr(part, field.name)
            part = part.add() if field.is_repeated else part
        part.data_location = onnx.TensorProto.EXTERNAL
        with pytest.raises(LatentwatchError, match="names external data"):
            Model(proto.SerializeToString(), "cpu")
