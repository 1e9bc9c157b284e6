"""Runs the programs of `export.py` on JAX's default device, and prints one JSON line for each. Needs no TensorFlow."""

import argparse
import json
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.extend import backend, mlir
from shapes import BATCH, FIELDS, IDS_PER_FIELD, generate_batches

Arrays = Mapping[str, np.ndarray]
Measurements = dict[str, float]

TIMING_ROW_COUNT = 2**21


class CompiledStep:
    """An exported program and its variables, on the default device."""

    def __init__(self, case: Arrays) -> None:
        device = jax.devices()[0]
        module = mlir.hlo_to_stablehlo(case["program"].tobytes())
        self.executable = device.client.compile_and_load(module, [device], backend.get_compile_options(1, 1))
        self.aliases = case["aliases"].tolist()
        variables, table_index = get_arrays(case, "variable"), case["weight_indices"][0]
        table_shape = int(case["vocabulary_size"]), variables[table_index].shape[1]
        variables[table_index] = np.resize(variables[table_index], table_shape)
        self.variables = jax.device_put(variables, device)

    def train_batch(self, arguments: Sequence[jax.Array]) -> jax.Array:
        """Enqueues one step, and returns its loss without waiting for it."""
        results = self.executable.execute_sharded([*arguments, *self.variables])
        outputs = results.disassemble_into_single_device_arrays()
        for output_index, variable_index in self.aliases:
            self.variables[variable_index] = outputs[output_index][0]
        return outputs[0][0]


def get_arrays(case: Arrays, prefix: str) -> list[np.ndarray]:
    """Returns the arrays whose keys begin with `prefix`, in the order of their keys."""
    return [case[key] for key in sorted(case) if key.startswith(prefix)]


def read_weights(step: CompiledStep, case: Arrays) -> np.ndarray:
    """Returns the table without its optimizer state, and the dense weights, as one vector."""
    table, *dense_weights = (np.asarray(step.variables[index]) for index in case["weight_indices"])
    parameter_column_count = get_arrays(case, "expected_weight")[0].shape[1]
    return np.concatenate([table[:, :parameter_column_count], *dense_weights], axis=None)


def compare_with_cpu_step(case: Arrays) -> Measurements:
    """Trains on the batches of `case`, and returns the absolute differences from the CPU step's results."""
    step = CompiledStep(case)
    initial_weights = read_weights(step, case)
    batches = zip(*(array[:, None] for array in get_arrays(case, "argument")), strict=True)
    losses = np.array([step.train_batch(jax.device_put(batch)) for batch in batches])
    expected_weights = np.concatenate(get_arrays(case, "expected_weight"), axis=None)
    differences, changes = (
        np.abs(weights - expected_weights) for weights in (read_weights(step, case), initial_weights)
    )
    return {
        "max_weight_difference": float(differences.max()),
        "mean_weight_difference": float(differences.mean()),
        "max_weight_change": float(changes.max()),
        "mean_weight_change": float(changes.mean()),
        "max_loss_difference": float(np.abs(losses - case["expected_losses"]).max()),
        "first_loss": float(losses[0]),
        "last_loss": float(losses[-1]),
    }


def generate_timing_batches(case: Arrays, row_count: int) -> list[list[jax.Array]]:
    """Returns the arguments of the steps on `row_count` generated rows, in device memory."""
    learning_rate, indices, values, labels, *weights = jax.device_put(get_arrays(case, "argument"))
    ids, all_labels = generate_batches(row_count // BATCH)
    all_indices = ids + IDS_PER_FIELD * np.arange(FIELDS, dtype=np.int32)
    batches = zip(all_indices.reshape(-1, *indices.shape), all_labels.reshape(-1, *labels.shape), strict=True)
    return [
        [learning_rate, jax.device_put(batch_indices), values, jax.device_put(batch_labels), *weights]
        for batch_indices, batch_labels in batches
    ]


def measure_throughput(case: Arrays, row_count: int, repeats: int) -> Measurements:
    """Returns the rows per second of `repeats` passes over `row_count` rows, after one warm-up pass."""
    step, batches = CompiledStep(case), generate_timing_batches(case, row_count)
    rates = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        losses = [step.train_batch(batch) for batch in batches]
        jax.block_until_ready([losses[-1], step.variables])
        rates.append(row_count / (time.perf_counter() - start))
    return {
        "median_rows_per_second": round(statistics.median(rates[1:])),
        "min_rows_per_second": round(min(rates[1:])),
        "max_rows_per_second": round(max(rates[1:])),
        "last_loss": float(losses[-1]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+", help="files that export.py wrote")
    parser.add_argument(
        "--rows", type=int, default=TIMING_ROW_COUNT, help="per timed pass: a multiple of the batch size"
    )
    parser.add_argument("--repeats", type=int, default=9, help="the number of timed passes")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)  # The step counters are int64.
    print(json.dumps({"device": jax.devices()[0].device_kind, "jax": jax.__version__}))
    for path in options.paths:
        case = dict(np.load(path))
        if "expected_losses" in case:
            measurements = compare_with_cpu_step(case)
        else:
            measurements = measure_throughput(case, options.rows, options.repeats)
        print(json.dumps({"case": path.stem, **measurements}), flush=True)


if __name__ == "__main__":
    main()
