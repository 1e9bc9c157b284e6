"""Exports `DistributedStep` as XLA programs, with the CPU step's losses and weights, for `replay.py`.

Each case is one `.npz` file, whose program trains on one batch. Its parameters are the arguments of
`DistributedStep._run_padded_loop` and then the variables. Its outputs are the loss and then the updated variables.
"""

import argparse
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from shapes import DIM, FIELDS, HIDDEN, IDS_PER_FIELD

from fmzoo.models import FM, DeepFM, FieldModel, TwoTower
from fmzoo.models.retrieval.loss import compute_sampled_softmax_loss
from fmzoo.models.training.distributed_step import DistributedStep
from fmzoo.models.training.optimizer import PARAMETER_COLUMNS
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.step import BatchLoss, SparseStep

Arrays = dict[str, np.ndarray]
ModelFactory = Callable[..., FieldModel]

L2, TEMPERATURE = 1e-3, 0.2

# Batches of 250 rows, with two lists of three entries, so that both axes are padded. Above retrieval's `GROUP_SIZE`,
# padding would move the boundaries between the groups of negatives, and the two steps would compute different losses.
COMPARISON_BATCH_SIZE, COMPARISON_ROW_WIDTH, COMPARISON_WIDTHS = 250, 12, [1, 1, 1, 1, 2, None, None]
COMPARISON_VOCABULARY_SIZE = 2000
COMPARISON_LEARNING_RATES = np.linspace(0.004, 0.001, 20)
COMPARISON_CASES = {
    "fm": (FM, ["float32"]),
    "deepfm": (DeepFM, ["float32", "tf32", "bfloat16"]),
    "retrieval": (partial(TwoTower, user=[0, 1, 4, 5], item=[2, 3, 6]), ["float32", "tf32"]),
}

TIMING_BATCH_SIZES = [4096, 32768]
TIMING_LEARNING_RATE = 0.001
TIMING_CASES = {
    "fm": (FM, ["float32"]),
    "deepfm": (DeepFM, ["tf32", "bfloat16"]),
    "deepfm_3x400": (partial(DeepFM, hidden=HIDDEN), ["tf32", "bfloat16"]),
}
# The packed table of a million ids is 96 MB. Only its first rows are stored, and `replay.py` repeats them.
MAX_STORED_ROWS = 4096


class ExportingStep(DistributedStep):
    """A `DistributedStep` on one replica, whose `train` stores its padded batches and updates no weights.

    Args:
        precision: Of the matrix products: "float32", "tf32" or "bfloat16". The last allows TF32 in float32 products.
    """

    def __init__(self, model: FieldModel, precision: str) -> None:
        strategy = tf.distribute.MirroredStrategy(["CPU:0"])
        super().__init__(model, strategy, L2, precision == "bfloat16", batch_loss=get_batch_loss(model))
        self.precision = precision

    def export_program(self, rows: Rows, learning_rates: np.ndarray) -> Arrays:
        """Returns the program, the initial variables, and the arguments of one step for each of `learning_rates`."""
        self.train(rows, learning_rates)
        first_arguments = [tf.constant(array[:1]) for array in self._arguments]
        tf.config.experimental.enable_tensor_float_32_execution(self.precision != "float32")
        function = tf.function(self._run_padded_loop, jit_compile=True, autograph=False)
        get_compiler_ir = function.experimental_get_compiler_ir(*first_arguments)
        handles = function.get_concrete_function(*first_arguments).captured_inputs
        handle_ids = [id(handle) for handle in handles]
        weights = self.strategy.experimental_local_results([self.packed_table, *self.dense_weights])[0]
        header = get_compiler_ir(stage="hlo").partition("\n")[0]
        aliases = np.array(re.findall(r"\{(\d+)\}: \((\d+),", header), int)
        return {
            "program": np.frombuffer(get_compiler_ir(stage="hlo_serialized"), np.uint8),
            # Each row is the index of an output, and that of the variable which it replaces.
            "aliases": aliases - [0, len(first_arguments)],
            "weight_indices": np.array([handle_ids.index(id(weight.handle)) for weight in weights]),
            "vocabulary_size": np.array(self.embedding.rows),
            **name_arrays("argument", self._arguments),
            **name_arrays("variable", [read_stored_rows(handle) for handle in handles]),
        }

    def _train_batches(self, rows: Rows, boundaries: np.ndarray, learning_rates: np.ndarray) -> float:
        self._arguments = [learning_rates, *self._pad_batches(rows, boundaries)]
        return np.nan


def read_stored_rows(handle: tf.Tensor) -> np.ndarray:
    """Returns the value of the variable whose resource handle is `handle`, up to `MAX_STORED_ROWS` rows."""
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=handle._handle_data.shape_and_type[0].dtype)
    return np.asarray(value[:MAX_STORED_ROWS] if value.shape.rank else value)


def name_arrays(prefix: str, arrays: Sequence[np.ndarray]) -> Arrays:
    """Returns `arrays` under keys that begin with `prefix` and sort in their order."""
    return {f"{prefix}_{index:03}": array for index, array in enumerate(arrays)}


def get_batch_loss(model: FieldModel) -> BatchLoss | None:
    return partial(compute_sampled_softmax_loss, model) if isinstance(model, TwoTower) else None


def build_comparison_model(model_factory: ModelFactory) -> FieldModel:
    """Returns a model with the same weights at each call, scaled so that the interactions contribute to the loss."""
    keras.utils.set_random_seed(0)
    model = model_factory(rows=COMPARISON_VOCABULARY_SIZE, fields=COMPARISON_WIDTHS, dim=DIM)
    model.embedding.table.assign(100 * model.embedding.table)
    if isinstance(model, TwoTower):
        model.score.scale.assign(1 / TEMPERATURE)
    return model


def generate_comparison_rows() -> Rows:
    """Returns weighted rows whose ids have a long tail, so that a batch repeats some ids and omits others."""
    rng = np.random.default_rng(0)
    shape = len(COMPARISON_LEARNING_RATES) * COMPARISON_BATCH_SIZE, COMPARISON_ROW_WIDTH
    indices = (COMPARISON_VOCABULARY_SIZE ** rng.random(shape)).astype(np.int32)
    return Rows(indices, rng.random(shape, "float32"), np.float32(indices[:, 0] % 2), rng.random(shape[0], "float32"))


def compute_expected_results(model: FieldModel, rows: Rows) -> Arrays:
    """Trains `model` with the CPU step in float32. Returns each step's loss, and the final weights."""
    step = SparseStep(model, L2, bfloat16=False, batch_loss=get_batch_loss(model))
    batches = np.arange(len(rows.labels)).reshape(-1, COMPARISON_BATCH_SIZE)
    losses = [
        step.train(rows.take(batch), np.array([learning_rate]))
        for batch, learning_rate in zip(batches, COMPARISON_LEARNING_RATES, strict=True)
    ]
    weights = [step.packed_table.numpy()[:, PARAMETER_COLUMNS], *(weight.numpy() for weight in step.dense_weights)]
    return {"expected_losses": np.array(losses), **name_arrays("expected_weight", weights)}


def export_comparison_cases(output_directory: Path) -> None:
    rows = generate_comparison_rows()
    for name, (model_factory, precisions) in COMPARISON_CASES.items():
        expected = compute_expected_results(build_comparison_model(model_factory), rows)
        for precision in precisions:
            step = ExportingStep(build_comparison_model(model_factory), precision)
            arrays = step.export_program(rows, COMPARISON_LEARNING_RATES)
            np.savez_compressed(output_directory / f"comparison-{name}-{precision}.npz", **arrays, **expected)


def export_timing_cases(output_directory: Path) -> None:
    """Exports each case with one batch of placeholder ids and labels, which `replay.py` replaces."""
    for name, (model_factory, precisions) in TIMING_CASES.items():
        keras.utils.set_random_seed(0)
        model = model_factory(rows=FIELDS * IDS_PER_FIELD, fields=FIELDS, dim=DIM)
        for precision in precisions:
            step = ExportingStep(model, precision)
            for batch_size in TIMING_BATCH_SIZES:
                shape = batch_size, FIELDS
                rows = Rows(np.zeros(shape, np.int32), np.ones(shape, np.float32), np.zeros(batch_size, np.float32))
                arrays = step.export_program(rows, np.array([TIMING_LEARNING_RATE]))
                np.savez_compressed(output_directory / f"timing-{name}-{precision}-{batch_size}.npz", **arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    export_comparison_cases(output_directory)
    export_timing_cases(output_directory)


if __name__ == "__main__":
    main()
