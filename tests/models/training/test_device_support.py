"""Checks `DistributedStep` against TensorFlow's GPU kernel registry and TPU validation, without either device."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute.tpu_strategy import validate_run_function
from tensorflow.python.framework import kernels, op_def_registry

from fmzoo.core.config import TrainingConfig
from fmzoo.core.registry import DEEP_DEFAULTS, LABELLED_MODELS
from fmzoo.models import FieldModel
from fmzoo.models.training import distributed_step
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.fit import fit_model
from fmzoo.models.training.rows import Rows
from small_models import ROWS, WIDTHS, build_untrained_model, make_inputs

# The runtime inlines or lowers these, so they have no kernels.
FUNCTION_OPS = {"PartitionedCall", "StatefulPartitionedCall", "While", "StatelessWhile", "If", "StatelessIf"}


class WithDropout(FieldModel):
    """Keras stores a random layer's seed in an int32 variable."""

    @staticmethod
    def terms(weights, vectors):
        return [keras.layers.Dropout(0.5)(weights)]


def build_model(name):
    return WithDropout(rows=ROWS, fields=WIDTHS) if name == "dropout" else build_untrained_model(name, "binary")


def has_kernel(op_name, attributes, device_types):
    def is_allowed(constraint):
        value = attributes[constraint.name]
        return set(value if isinstance(value, list) else [value]) <= set(constraint.allowed_values.list.type)

    registered = kernels.get_registered_kernels_for_op(op_name).kernel
    return any(
        kernel.device_type in device_types and all(is_allowed(constraint) for constraint in kernel.constraint)
        for kernel in registered
    )


def get_type_attributes(node):
    defaults = {attribute.name: attribute.default_value for attribute in op_def_registry.get(node.op).attr}
    return {name: value.type or list(value.list.type) for name, value in (defaults | dict(node.attr)).items()}


def iterate_nodes(graph_def):
    """Yields each node of a graph and of its functions, and whether XLA compiles it."""
    functions = {function.signature.name: function for function in graph_def.library.function}

    def visit_nodes(nodes, is_compiled):
        for node in nodes:
            yield node, is_compiled
            for name in filter(None, (value.func.name for value in node.attr.values())):
                must_compile = "_XlaMustCompile" in functions[name].attr and functions[name].attr["_XlaMustCompile"].b
                yield from visit_nodes(functions[name].node_def, is_compiled or must_compile)

    return visit_nodes(graph_def.node, False)


def train_on_strategy(model, strategy):
    inputs = make_inputs(16)
    dataset = ShardedDataset.from_rows(Rows(inputs["indices"], inputs["values"], np.arange(16, dtype="float32") % 2))
    config = TrainingConfig(l2=0.01, epochs=1, batch_size=8)
    fit_model(model, dataset, dataset, config, DEEP_DEFAULTS, strategy=strategy)


def find_unsupported_ops(model_name, monkeypatch):
    model, steps, variable_types = build_model(model_name), [], set()
    initialize = distributed_step.DistributedStep.__init__

    def record_step(step, *arguments, **keywords):
        steps.append(step)
        initialize(step, *arguments, **keywords | {"bfloat16": True})

    def record_variable(create_variable, **keywords):
        variable = create_variable(**keywords)
        variable_types.add(variable.dtype.as_datatype_enum)
        return variable

    monkeypatch.setattr(distributed_step.DistributedStep, "__init__", record_step)
    with tf.variable_creator_scope(record_variable):
        train_on_strategy(model, tf.distribute.MirroredStrategy(["CPU:0"]))
    [loop] = steps[0]._loops_by_shape.values()
    nodes = list(iterate_nodes(loop.get_concrete_function().graph.as_graph_def()))
    assert tf.float32.as_datatype_enum in variable_types
    assert sum(is_compiled for _, is_compiled in nodes) > 100

    # A variable without a GPU kernel stays on the host, where a compiled function cannot read it.
    unsupported = {
        f"a variable of {tf.as_dtype(dtype).name}"
        for dtype in variable_types
        if not has_kernel("VarHandleOp", {"dtype": dtype}, {"GPU", "DEFAULT"})
    }
    for node, is_compiled in nodes:
        device_types = {"XLA_GPU_JIT"} if is_compiled else {"GPU", "DEFAULT"}
        if node.op not in FUNCTION_OPS and not has_kernel(node.op, get_type_attributes(node), device_types):
            unsupported.add(f"{node.op} on {min(device_types)}")
    return unsupported


@pytest.mark.parametrize(
    "model_name",
    [
        pytest.param(name, marks=() if name in ("fm", "deepfm", "dropout") else pytest.mark.slow)
        for name in [*LABELLED_MODELS, "dropout"]
        if name != "gbfm"
    ],
)
def test_every_op_and_variable_of_the_step_has_a_gpu_kernel(model_name, monkeypatch):
    assert find_unsupported_ops(model_name, monkeypatch) == set()


def test_every_function_that_replicas_run_passes_tpu_validation(monkeypatch):
    strategy, validated_functions = tf.distribute.MirroredStrategy(["CPU:0"]), []

    def validate_and_run(function, *arguments, run=strategy.run, **keywords):
        validate_run_function(function)
        validated_functions.append(function)
        return run(function, *arguments, **keywords)

    monkeypatch.setattr(strategy, "run", validate_and_run)
    # The initial weights are broadcast only in a multi-worker cluster, so the test forces that call.
    reset_state = distributed_step.DistributedStep.reset_state
    monkeypatch.setattr(
        distributed_step.DistributedStep,
        "reset_state",
        lambda step, *arguments: (reset_state(step, *arguments), step._broadcast_weights()),
    )
    train_on_strategy(build_model("deepfm"), strategy)
    assert len({function.__name__ for function in validated_functions}) == 3
