"""The same ONNX file as every peer runs it: a bare session on one thread."""

import json
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

_options = onnxruntime.SessionOptions()
_options.intra_op_num_threads = 1
_session = onnxruntime.InferenceSession(os.environ["MODEL"], _options, ["CPUExecutionProvider"])
_manifest = json.loads(_session.get_modelmeta().custom_metadata_map["latentwatch.manifest"])

SENSORS, THRESHOLD = _manifest["sensors"], _manifest["threshold"]


def score(rows):
    return _session.run(["reconstruction_error"], {"values": np.asarray(rows, np.float64)})[0]
