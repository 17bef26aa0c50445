"""The pumps' model with its graph altered, and sealed again as an uploader could."""

import onnx
from onnx import parser

from latentwatch.model.manifest import BLANK_CHECKSUM, CHECKSUM_KEY, seal
from tests.rig import PUMPS

_LOOP = """
    yes = Constant<value = bool {1}>()
    nought = Constant<value = double {0}>()
    looped = Loop(trips, yes, nought) <body = step (int64 i, bool go, double x) => (bool on, double y) {
        on = Identity(go)
        y = Sin(x)
    }>
    altered = Add(values, looped)
"""  # noqa: E501
_ROWS = "first = Constant<value = int64 {0}>() shape = Shape(values) rows = Gather(shape, first)"

ALWAYS_SLOW = "trips = Constant<value = int64 {1000000000000}>()" + _LOOP
SLOW_ON_LARGE_BATCHES = f"{_ROWS} square = Mul(rows, rows) trips = Mul(square, rows)" + _LOOP
SLOW_TO_LOAD = (  # ONNX Runtime folds constants as it creates the session
    "size = Constant<value = int64[2] {1500, 1500}>() m0 = ConstantOfShape<value = double[1] {0}>(size)"  # noqa: E501
    + "".join(f" m{n + 1} = MatMul(m{n}, m{n})" for n in range(2000))
    + " total = ReduceSum<keepdims = 0>(m2000) altered = Add(values, total)"
)
HUGE_ON_LARGE_BATCHES = """
    rows = Shape<end = 1>(values)
    size = Concat<axis = 0>(rows, rows, rows)
    cube = ConstantOfShape<value = double[1] {0}>(size)
    total = ReduceSum<keepdims = 0>(cube)
    altered = Add(values, total)
"""


def sealed(proto):
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    onnx.helper.set_model_props(proto, metadata | {CHECKSUM_KEY: BLANK_CHECKSUM})
    return seal(proto.SerializeToString())


def with_first_nodes(text):
    """The nodes turn `values` into `altered`, which the network then reads."""
    proto = onnx.load(PUMPS)
    for node in proto.graph.node:
        node.input[:] = ["altered" if name == "values" else name for name in node.input]
    first = parser.parse_graph(f"g (double[n, m] values) => (double[n, m] altered) {{ {text} }}")
    nodes = [*first.node, *proto.graph.node]
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    return sealed(proto)
