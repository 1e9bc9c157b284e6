import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from fmzoo.models import FM, DeepFM, FieldModel
from fmzoo.models.keras_compat import find_layers
from fmzoo.models.training.distributed_step import DistributedStep, sum_segments_exactly
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.step import SparseStep

LEARNING_RATES = np.linspace(0.02, 0.005, 10)


class WithDenseDropout(FieldModel):
    @staticmethod
    def terms(weights, vectors):
        hidden = keras.layers.Dense(8)(keras.layers.Flatten()(vectors))
        return [weights, keras.layers.Dropout(0.5)(hidden)]


def make_rows():
    """Batches of 18 and 19 rows, with two lists of three entries, so that both axes are padded."""
    rng = np.random.default_rng(0)
    indices = rng.integers(1, 60, size=(185, 9), dtype="int32")
    return Rows(
        indices, rng.random(indices.shape, "float32"), np.float32(indices[:, 0] % 2), rng.random(185, "float32")
    )


def build_model(model_class, **settings):
    keras.utils.set_random_seed(0)
    model = model_class(rows=60, fields=[1, 2, None, None], dim=3, **settings)
    model.embedding.table.assign(300 * model.embedding.table)
    return model


def build_single_device_step(model, **options):
    return DistributedStep(model, tf.distribute.MirroredStrategy(["CPU:0"]), **options)


def get_loop_graph(step):
    [loop] = step._loops_by_shape.values()
    return loop.get_concrete_function().graph.as_graph_def()


@pytest.mark.parametrize("model_class, settings", [(FM, {"task": "regression"}), (DeepFM, {"hidden": [4]})])
def test_compiled_step_matches_the_cpu_step(model_class, settings):
    rows, models = make_rows(), [build_model(model_class, **settings) for _ in range(2)]
    for model in models:
        model.score.scale.assign(2.0 if model.task == "regression" else 1.0)
    steps = SparseStep(models[0], 0.01, bfloat16=False), build_single_device_step(models[1], l2=0.01, bfloat16=False)
    cpu_loss, compiled_loss = (step.train(rows, LEARNING_RATES) for step in steps)
    for step in steps:
        step.write_weights_to_model(rows)
    assert compiled_loss == pytest.approx(cpu_loss, abs=1e-5)
    cpu_state, compiled_state = (
        [*step.model.get_weights(), *tf.nest.flatten(step.take_snapshot()[1])] for step in steps
    )
    for actual, expected in zip(compiled_state, cpu_state, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)

    functions = get_loop_graph(steps[1]).library.function
    xla_ops = {node.op for function in functions if "_XlaMustCompile" in function.attr for node in function.node_def}
    assert {"ResourceGather", "ResourceScatterUpdate", "ResourceApplyAdam", "Sum"} <= xla_ops


def test_bfloat16_step_resamples_dropout_and_leaves_the_model_in_float32():
    model = build_model(WithDenseDropout)
    step, rows = build_single_device_step(model, bfloat16=True), make_rows()
    assert len({step.train(rows, np.zeros(1)) for _ in range(3)}) == 3
    assert "DT_BFLOAT16" in str(get_loop_graph(step))
    assert {layer.compute_dtype for layer in find_layers(model, keras.Layer)} == {"float32"}


def run_replicas(mode, environments):
    command = [sys.executable, Path(__file__).with_name("train_on_replicas.py"), mode]
    with ExitStack() as stack:
        processes = []
        for environment in environments:
            processes.append(subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE))
            stack.callback(processes[-1].kill)
        return [json.loads(process.communicate(timeout=300)[0]) for process in processes]


def assert_matches_cpu(result):
    assert result["distributed"]["replicas"] == 2
    assert result["cpu"]["replicas"] == 1
    for key in ("train_losses", "losses", "predictions"):
        assert result["distributed"][key] == pytest.approx(result["cpu"][key], abs=1e-4)


@pytest.mark.slow
def test_two_devices_match_one():
    assert_matches_cpu(*run_replicas("devices", [{}]))


@pytest.mark.slow
def test_two_workers_match_one_device():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in (0, 1)]
    results = run_replicas("workers", [{"TF_CONFIG": config, "no_grpc_proxy": "127.0.0.1"} for config in configs])
    assert [result["is_chief"] for result in results] == [True, False]
    for result in results:
        assert_matches_cpu(result)


@given(st.integers(0, 2**32 - 1))
def test_segment_sums_are_accurate_and_do_not_depend_on_the_order_of_the_rows(seed):
    rng = np.random.default_rng(seed)
    values = np.float32(rng.normal(size=(2000, 3)) * rng.lognormal(0, 2, (2000, 1)) * [1e-20, 0, 1e20])
    segment_ids, order = rng.integers(6, size=2000), rng.permutation(2000)
    sums = sum_segments_exactly(values, segment_ids, 7)
    assert np.array_equal(sums, sum_segments_exactly(values[order], segment_ids[order], 7))
    expected = [values[segment_ids == index].sum(axis=0, dtype="float64") for index in range(7)]
    np.testing.assert_allclose(sums, expected, rtol=2e-7)
