"""Trains on two replicas and then on the CPU, and prints both results as JSON. The argument is `devices` or `workers`.

TensorFlow fixes its devices and its cluster at startup, so tests run this script in a subprocess.
"""

import json
import sys

import keras
import numpy as np
import tensorflow as tf

from fmzoo.core.config import TrainingConfig
from fmzoo.core.registry import DEEP_DEFAULTS
from fmzoo.models import DeepFM
from fmzoo.models.training import distributed_step, hardware, step
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.fit import fit_model
from fmzoo.models.training.rows import Rows


def train_and_predict(strategy, seed):
    keras.utils.set_random_seed(seed)
    model, rng = DeepFM(rows=30, fields=[1, 2, None], dim=3, hidden=[4]), np.random.default_rng(0)
    model.embedding.table.assign(300 * model.embedding.table)
    indices = rng.integers(30, size=(7, 6), dtype="int32")
    rows = Rows(indices, rng.random((7, 6), "float32"), np.float32(indices[:, 0] % 2), 0.5 + rng.random(7, "float32"))
    # Seven rows in four batches: one batch has fewer rows than there are replicas.
    dataset, config = ShardedDataset.from_rows(rows), TrainingConfig(l2=0.01, epochs=3, batch_size=2)
    summary = fit_model(model, dataset, dataset, config, DEEP_DEFAULTS, strategy=strategy).to_summary()
    assert not any(isinstance(weight.value, tf.distribute.DistributedValues) for weight in model.weights)
    return summary | {"predictions": model({"indices": rows.indices, "values": rows.values}).numpy().ravel().tolist()}


if __name__ == "__main__":
    # Rounding to bfloat16 would hide a small error.
    step.has_fast_bfloat16 = distributed_step.has_fast_bfloat16 = lambda *_: False
    if sys.argv[1] == "devices":
        [cpu] = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    else:
        strategy = hardware.find_strategy()
    is_chief = hardware.is_chief()
    distributed_result = train_and_predict(strategy, seed=0 if is_chief else 1)
    print(json.dumps({"is_chief": is_chief, "distributed": distributed_result, "cpu": train_and_predict(None, seed=0)}))
