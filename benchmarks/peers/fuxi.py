"""FuxiCTR's runs. It gets rows that are encoded and in memory, which is quicker than its own loaders."""

import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from fuxictr.pytorch.torch_utils import seed_everything
from jobs import Measurements
from processes import time_call
from shapes import BATCH, FIELDS, IDS_PER_FIELD, generate_batches

from peers.encoding import EncodedRows, encode_files
from peers.fuxi_models import Batch, Model

# The BARS benchmark's experiment DeepFM_frappe_x1_001.
# Its batch, network, learning rate and early stopping are the same as elsewhere.
BARS_FRAPPE, BARS_SEED, BARS_EPOCHS = {"dim": 10, "dropout": 0.2, "embedding_regularizer": 0.05}, 2021, 100
WARM_UP_STEPS = 2
torch.set_flush_denormal(True)  # Adam's moments for absent ids decay into the CPU's slow range.


class Loader:
    """Yields batches in the form of FuxiCTR's data loaders."""

    def __init__(self, rows: EncodedRows) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return math.ceil(len(self.rows.labels) / BATCH)

    def __iter__(self) -> Iterator[Batch]:
        for ids, labels in self.rows.iterate_batches():
            yield {f"f{field}": column for field, column in enumerate(ids.T.contiguous())} | {"label": labels}


def time_epoch(name: str, log: Path) -> Measurements:
    """Returns the rows a second of one epoch of the model `name` on the log."""
    [rows] = encode_files([log], min_count=2)
    return _measure_throughput(name, rows)


def time_steps(name: str, steps: int) -> Measurements:
    """Returns the rows a second of the model `name` on generated batches."""
    ids, labels = map(torch.from_numpy, generate_batches(steps))
    return _measure_throughput(name, EncodedRows(ids.long(), labels, [IDS_PER_FIELD] * FIELDS))


def time_frappe(files: list[Path], target_auc: float) -> Measurements:
    """Takes the training, validation and test files, and runs FuxiCTR's own `fit`, which validates each epoch."""
    seed_everything(BARS_SEED)
    train, valid, test = map(Loader, encode_files(files, min_count=1))
    measurements: Measurements = {}

    class TimedModel(Model):
        def checkpoint_and_earlystop(self, logs: Measurements) -> None:
            if logs["AUC"] >= target_auc and not measurements:
                measurements.update(
                    seconds_to_target=time.perf_counter() - start, epochs_to_target=self._epoch_index + 1
                )
            super().checkpoint_and_earlystop(logs)

    with tempfile.TemporaryDirectory() as checkpoints:
        model = TimedModel("deepfm", train.rows.sizes, model_root=checkpoints, **BARS_FRAPPE)
        Path(model.model_dir).mkdir()
        start = time.perf_counter()
        model.fit(train, BARS_EPOCHS, valid)
        measurements["seconds"] = time.perf_counter() - start
    return measurements | {"auc": float(model.evaluate(test)["AUC"])}


def _measure_throughput(name: str, rows: EncodedRows) -> Measurements:
    model = Model(name, rows.sizes)

    def train(rows: EncodedRows) -> None:
        for batch in Loader(rows):
            model.train_step(batch)

    train(rows.take_batches(WARM_UP_STEPS))
    return {"rows_per_second": len(rows.labels) / time_call(train, rows)}
