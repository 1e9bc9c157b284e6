import json
import os

import pytest
import tensorflow as tf

from fmzoo.models.training import hardware


@pytest.mark.parametrize(
    "job_sizes, task, expected",
    [
        ({}, None, True),
        ({"worker": 1}, ("worker", 0), True),
        ({"worker": 2}, ("worker", 1), False),
        ({"chief": 1, "worker": 2}, ("worker", 0), False),
        ({"chief": 1, "worker": 2}, ("chief", 0), True),
    ],
)
def test_only_the_first_process_is_the_chief(monkeypatch, job_sizes, task, expected):
    cluster = {job: ["127.0.0.1:0"] * count for job, count in job_sizes.items()}
    config = task and json.dumps({"cluster": cluster, "task": {"type": task[0], "index": task[1]}})
    monkeypatch.setenv("TF_CONFIG", config or "")
    assert hardware.is_chief() == expected


@pytest.mark.parametrize(
    "devices, variable, expected",
    [
        ([], None, None),
        (["GPU"], None, "GPUs"),
        (["TPU"], None, ("TPU", "local")),
        ([], "TPU_NAME", ("TPU", "remote")),
    ],
)
def test_find_strategy_resolves_a_tpu_only_if_one_is_attached_or_named(monkeypatch, devices, variable, expected):
    for name in (*hardware.TPU_VARIABLES, "TF_CONFIG"):
        monkeypatch.setenv(name, "remote" if name == variable else "")
    for module, name, stub in [
        (tf.config, "list_physical_devices", devices.count),
        (tf.config, "get_visible_devices", devices.count),
        (tf.config, "experimental_connect_to_cluster", str),
        (tf.tpu.experimental, "initialize_tpu_system", str),
        (tf.distribute.cluster_resolver, "TPUClusterResolver", str),
        (tf.distribute, "TPUStrategy", lambda resolver: ("TPU", resolver)),
        (tf.distribute, "MirroredStrategy", lambda: "GPUs"),
    ]:
        monkeypatch.setattr(module, name, stub)
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"})
    assert hardware.find_strategy.__wrapped__() == expected
    assert ("autotune_level=0" in os.environ.get("XLA_FLAGS", "")) == (expected == "GPUs")
