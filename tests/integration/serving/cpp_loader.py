"""Loads a SavedModel with TensorFlow's C++ loader, as TF Serving does, and runs a signature.

Usage: cpp_loader.py DIRECTORY... < [{"signature": name, "output": name, "inputs": {name: values}}, ...]. Prints, for
each directory and request, the flattened float32 output as JSON.
"""

import ctypes
import json
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

LIBRARY = ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2")))
STRING_BYTES = 24  # The size of a TF_TString.


class Output(ctypes.Structure):
    _fields_ = [("operation", c_void_p), ("index", c_int)]


def call_c_api(name, *arguments, returns=c_void_p):
    function = getattr(LIBRARY, name)
    function.restype = returns
    result = function(*arguments)
    return c_void_p(result) if returns is c_void_p else result


def create_tensor(values, dtype):
    is_text = dtype == tf.string
    array = None if is_text else np.array(values, dtype.as_numpy_dtype)
    size = len(values) * STRING_BYTES if is_text else array.nbytes
    tensor = call_c_api("TF_AllocateTensor", dtype.as_datatype_enum, byref(c_int64(len(values))), 1, c_size_t(size))
    data = call_c_api("TF_TensorData", tensor).value
    if not is_text:
        ctypes.memmove(data, array.tobytes(), size)
    for index, text in enumerate(values if is_text else ()):
        address = c_void_p(data + index * STRING_BYTES)
        call_c_api("TF_StringInit", address)
        call_c_api("TF_StringCopy", address, text.encode(), c_size_t(len(text.encode())))
    return tensor


def run_requests(directory, requests):
    def check_status():
        assert call_c_api("TF_GetCode", status, returns=c_int) == 0, call_c_api("TF_Message", status, returns=c_char_p)

    def get_output(info):
        name, index = info.name.split(":")
        return Output(call_c_api("TF_GraphOperationByName", graph, name.encode()), int(index))

    status, graph, options = call_c_api("TF_NewStatus"), call_c_api("TF_NewGraph"), call_c_api("TF_NewSessionOptions")
    tags = byref(c_char_p(b"serve"))
    session = call_c_api(
        "TF_LoadSessionFromSavedModel", options, None, directory.encode(), tags, 1, graph, None, status
    )
    check_status()
    [saved] = SavedModel.FromString(Path(directory, "saved_model.pb").read_bytes()).meta_graphs

    def run_request(signature, output, inputs):
        signature_def = saved.signature_def[signature]
        infos, count = dict(signature_def.inputs), len(signature_def.inputs)
        feeds = (Output * count)(*map(get_output, infos.values()))
        tensors = (create_tensor(inputs[name], tf.as_dtype(info.dtype)) for name, info in infos.items())
        fetch, result = get_output(signature_def.outputs[output]), c_void_p()
        feed_arguments, fetch_arguments = (feeds, (c_void_p * count)(*tensors), count), (byref(fetch), byref(result), 1)
        call_c_api("TF_SessionRun", session, None, *feed_arguments, *fetch_arguments, None, 0, None, status)
        check_status()
        size = call_c_api("TF_TensorElementCount", result, returns=c_int64)
        return ctypes.cast(call_c_api("TF_TensorData", result), POINTER(ctypes.c_float))[:size]

    return [run_request(**request) for request in requests]


if __name__ == "__main__":
    requests = json.load(sys.stdin)
    print(json.dumps([run_requests(directory, requests) for directory in sys.argv[1:]]))
