"""Open a model in ONNX Runtime on the requested device, with no silent fallback."""

import contextlib
import ctypes
import io
import sys
from dataclasses import dataclass
from typing import Literal, get_args

import onnxruntime

from latentwatch.errors import LatentwatchError

DeviceChoice = Literal["auto", "cuda", "cpu"]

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
        return Runtime(_session(content, [CPU]), "cpu", "as asked")
    except Exception:  # ONNX Runtime's errors share no narrower class
        raise LatentwatchError("it is damaged or not an ONNX file; copy it again") from None


def move(runtime: Runtime, content: bytes, device: DeviceChoice) -> Runtime:
    """Move a model that has opened on the CPU to the chosen device."""
    if device == "cpu":
        return runtime
    try:
        cpu_session = runtime.session if device == "auto" else None
        return Runtime(
            _open_cuda(content), "cuda", "its provider loaded, with TF32 off", cpu_session
        )
    except _NoCudaError as cause:
        if device == "cuda":
            raise LatentwatchError(f"CUDA cannot be used: {cause}; or use --device cpu") from None
        return Runtime(runtime.session, "cpu", f"CUDA cannot be used: {cause}")


def _open_cuda(content: bytes) -> onnxruntime.InferenceSession:
    if CUDA not in onnxruntime.get_available_providers():
        raise _NoCudaError("this ONNX Runtime was built without it; install onnxruntime-gpu alone")
    if not _loads(_DRIVER):
        raise _NoCudaError(f"{_DRIVER} was not found; install the NVIDIA driver")
    with contextlib.redirect_stdout(io.StringIO()):  # it prints the missing libraries
        onnxruntime.preload_dlls()
    if missing := [library for library in _LIBRARIES if not _loads(library)]:
        raise _NoCudaError(f"{', '.join(missing)} not found; install latentwatch's `cuda` extra")
    try:
        session = _session(content, [(CUDA, CUDA_OPTIONS), CPU])
    except Exception as error:
        raise _NoCudaError(" ".join(str(error).split())[-300:]) from None
    # When the provider fails to load, ONNX Runtime hands back a working CPU session.
    if CUDA not in session.get_providers():
        raise _NoCudaError("its provider did not load; check for driver 580 or later")
    return session


def _session(content: bytes, providers: list[object]) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # no busy-waiting pool; `Graph` splits large inputs
    options.log_severity_level = 4  # errors arrive as exceptions
    return onnxruntime.InferenceSession(content, options, providers, enable_fallback=False)


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
