"""Open a model in ONNX Runtime on the requested device, with no silent fallback."""

import contextlib
import ctypes
import io
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

import onnxruntime
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from latentwatch.errors import LatentwatchError

DeviceChoice = Literal["auto", "cuda", "cpu"]
Warm = TypeVar("Warm")

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
CUDA_OPTIONS = {
    "use_tf32": "0",  # TF32 rounds to 1e-3, which is as large as a good model's residuals
    "cudnn_conv_algo_search": "HEURISTIC",  # the default searches anew for every batch size
}

if sys.platform == "win32":
    _DRIVER = "nvcuda.dll"
    _LIBRARIES = ("cudart64_13.dll", "cublas64_13.dll", "cublasLt64_13.dll", "curand64_10.dll")
else:
    _DRIVER = "libcuda.so.1"
    _LIBRARIES = ("libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcurand.so.10")

# Every field of onnx.proto that leads to a tensor: message -> field number -> message.
_TENSOR_PATHS = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_EXTERNAL_DATA, _DATA_LOCATION = 13, 14  # fields of a tensor
_MAX_DEPTH = 100  # as in protobuf's own parser


@dataclass(frozen=True)
class Runtime:
    session: onnxruntime.InferenceSession
    device: Literal["cuda", "cpu"]
    reason: str  # why this device
    cpu_session: onnxruntime.InferenceSession | None = None  # for small batches


class _NoCudaError(Exception):
    pass


def check_device(device: str) -> None:
    if device not in get_args(DeviceChoice):
        raise LatentwatchError(f"the device must be auto, cuda or cpu, not {device!r}")


def open_cpu(content: bytes) -> Runtime:
    try:
        if not _names_external_data(content):
            return Runtime(_session(content, [CPU]), "cpu", "as asked")
    except Exception:  # ONNX Runtime's errors share no narrower class
        raise LatentwatchError("it is damaged or not an ONNX file; copy it again") from None
    raise LatentwatchError(
        "it names external data, and a model may not read other files; "
        "give a file that `latentwatch train` wrote"
    )


def start(
    on_cpu: Runtime, content: bytes, device: DeviceChoice, warm_up: Callable[[Runtime], Warm]
) -> tuple[Runtime, Warm]:
    """Move a model that has opened on the CPU to the chosen device, and warm it up there.

    Only the first runs show that a card has no kernels, no free memory or no cuDNN.
    """
    if device != "cpu":
        try:
            cpu_session = on_cpu.session if device == "auto" else None
            reason = "its provider loaded, with TF32 off"
            on_gpu = Runtime(_open_cuda(content), "cuda", reason, cpu_session)
            return on_gpu, warm_up(on_gpu)
        except Exception as error:
            reason = f"CUDA cannot be used: {_brief(error)}"
        if device == "cuda":
            raise LatentwatchError(f"{reason}; or use --device cpu")
        on_cpu = Runtime(on_cpu.session, "cpu", reason)
    try:
        return on_cpu, warm_up(on_cpu)
    except Exception as error:
        raise LatentwatchError(
            f"the model does not run ({_brief(error)}); give a file that `latentwatch train` wrote"
        ) from None


def _brief(error: Exception) -> str:
    return textwrap.shorten(str(error), 600)


def _names_external_data(content: bytes, message: str = "model", depth: int = 0) -> bool:
    """ONNX Runtime would read such data from the working folder, and has no switch against it."""
    if depth > _MAX_DEPTH:
        raise RecursionError
    fields = UnknownFieldSet(Empty.FromString(content))
    if message == "tensor":
        return any(x.field_number in (_EXTERNAL_DATA, _DATA_LOCATION) and x.data for x in fields)
    paths = _TENSOR_PATHS[message]
    return any(
        _names_external_data(field.data, paths[field.field_number], depth + 1)
        for field in fields
        if field.field_number in paths
    )


def _open_cuda(content: bytes) -> onnxruntime.InferenceSession:
    if CUDA not in onnxruntime.get_available_providers():
        raise _NoCudaError("this ONNX Runtime was built without it; install onnxruntime-gpu alone")
    if not _loads(_DRIVER):
        raise _NoCudaError(f"{_DRIVER} was not found; install the NVIDIA driver")
    with contextlib.redirect_stdout(io.StringIO()):  # it prints the missing libraries
        onnxruntime.preload_dlls()
    if missing := [library for library in _LIBRARIES if not _loads(library)]:
        raise _NoCudaError(f"{', '.join(missing)} not found; install latentwatch's `cuda` extra")
    session = _session(content, [(CUDA, CUDA_OPTIONS), CPU])
    # When the provider fails to load, ONNX Runtime hands back a working CPU session.
    if CUDA not in session.get_providers():
        raise _NoCudaError("its provider did not load; check for driver 580 or later")
    return session


def _session(content: bytes, providers: list[object]) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # no busy-waiting pool; `Graph` splits large inputs
    options.log_severity_level = 4  # errors arrive as exceptions
    options.add_session_config_entry("session.load_model_format", "ONNX")  # as it was checked
    return onnxruntime.InferenceSession(content, options, providers, enable_fallback=False)


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
