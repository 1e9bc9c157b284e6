"""Detects the devices to train on, this process's role in a cluster, and bfloat16 support."""

import json
import os
from functools import cache
from pathlib import Path

import tensorflow as tf

# Resolving a remote TPU makes network requests, so it is tried only if one of these environment variables is set.
TPU_VARIABLES = ("TPU_NAME", "TPU_CONFIG", "KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS")
MIN_BFLOAT16_COMPUTE_CAPABILITY = (8, 0)
# Autotuning chooses each matrix product's algorithm by timing, so its rounding can differ between runs.
REPRODUCIBLE_XLA_FLAGS = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"


@cache
def find_strategy() -> tf.distribute.Strategy | None:
    """Returns a strategy for a TPU, the workers in `TF_CONFIG` or the local GPUs, in that order; otherwise None.

    Call it before TensorFlow runs any operation, after which the process cannot join a cluster.
    """
    has_tpu_variable = any(os.environ.get(variable) for variable in TPU_VARIABLES)
    if has_tpu_variable or tf.config.list_physical_devices("TPU"):
        tpu_name = (os.environ.get("TPU_NAME") or None) if has_tpu_variable else "local"
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu_name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    if has_gpu := bool(tf.config.get_visible_devices("GPU")):
        os.environ.setdefault("XLA_FLAGS", REPRODUCIBLE_XLA_FLAGS)
    if len(_list_workers()) > 1:
        return tf.distribute.MultiWorkerMirroredStrategy()
    return tf.distribute.MirroredStrategy() if has_gpu else None


def is_chief() -> bool:
    """Whether this process writes the results: the first of the workers in `TF_CONFIG`, or the only one."""
    workers, task = _list_workers(), _read_tf_config().get("task", {})
    return len(workers) < 2 or (task.get("type"), int(task.get("index", 0))) == workers[0]


def has_fast_bfloat16(device_type: str = "CPU") -> bool:
    """Whether devices of `device_type` multiply bfloat16 natively. Emulated bfloat16 is slower than float32."""
    if device_type == "GPU":
        details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
        return all(gpu.get("compute_capability", (0, 0)) >= MIN_BFLOAT16_COMPUTE_CAPABILITY for gpu in details)
    if device_type == "TPU":
        return True
    cpuinfo = Path("/proc/cpuinfo")
    flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    # TensorFlow uses those instructions only through oneDNN.
    return bool(flags & {"avx512_bf16", "amx_bf16"}) and os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"


def _read_tf_config() -> dict:
    return json.loads(os.environ.get("TF_CONFIG") or "{}")


def _list_workers() -> list[tuple[str, int]]:
    """Returns the job name and task index of each worker in `TF_CONFIG`, the chief first."""
    cluster = _read_tf_config().get("cluster", {})
    return [(job, index) for job in ("chief", "worker") for index in range(len(cluster.get(job, ())))]
