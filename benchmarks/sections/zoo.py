"""Each model's training step alone against FuxiCTR's, and the FM layer's time as fields are added."""

import timeit
from collections.abc import Iterator

import numpy as np
from jobs import Directories, Job, Measurements
from page import format_number, format_ratio, format_table
from processes import call_in_subprocess, call_peer, time_call
from results import Results
from shapes import DEPTH, DIM, FFM_DIM, FIELDS, HIDDEN, IDS_PER_FIELD, generate_batches

MODELS = ["linear", "fm", "fwfm", "ffm", "deepfm", "xdeepfm", "dcnv2", "finalmlp"]  # FuxiCTR has no MF or NCF.
STEPS, L2 = 16, 1e-5
LAYER_FIELDS, LAYER_BATCH = [10, 30, 100, 300, 1000], 1024


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    for model in MODELS:
        yield Job(model, "fmzoo", call_in_subprocess, time_steps, model)
        yield Job(model, "FuxiCTR", call_peer, "fuxi.time_steps", model, STEPS)
    yield Job("FMLayer", "fmzoo", call_in_subprocess, time_fm_layer)


def time_steps(model: str) -> Measurements:
    """Returns the rows a second of the model's training step."""
    from fmzoo.core.config import ModelConfig
    from fmzoo.core.registry import MODEL_SPECS
    from fmzoo.models import build_model
    from fmzoo.models.training.rows import Rows
    from fmzoo.models.training.step import SparseStep

    size = {"dim": FFM_DIM if model == "ffm" else DIM, "hidden": tuple(HIDDEN), "depth": DEPTH}
    config = ModelConfig(model, **{setting: size[setting] for setting in size.keys() & MODEL_SPECS[model].settings})
    train = SparseStep(build_model(config, rows=FIELDS * IDS_PER_FIELD, fields=[1] * FIELDS, task="binary"), L2).train
    ids, labels = generate_batches(STEPS)
    rows = Rows(ids + np.arange(FIELDS, dtype=np.int32) * IDS_PER_FIELD, np.ones(ids.shape, np.float32), labels)
    rates = np.full(STEPS, 1e-3)
    train(rows, rates)  # Tracing and first allocations are not timed.
    return {"rows_per_second": len(labels) / time_call(train, rows, rates)}


def time_fm_layer() -> Measurements:
    """Returns the nanoseconds for each embedding of a forward and backward pass, by the number of fields."""
    import tensorflow as tf

    from fmzoo.models import FMLayer

    def time_forward_and_backward(fields: int) -> float:
        layer, vectors = FMLayer(), tf.random.normal((LAYER_BATCH, fields, DIM))

        @tf.function(autograph=False)
        def run_passes(vectors: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(vectors)
                scores = layer(vectors)
            return scores, tape.gradient(scores, vectors)

        return min(timeit.repeat(lambda: run_passes(vectors), number=1, repeat=10))

    return {str(fields): 1e9 * time_forward_and_backward(fields) / fields / LAYER_BATCH for fields in LAYER_FIELDS}


def format_results(results: Results) -> str:
    rows = []
    for model in MODELS:
        theirs, ours = (results(model, tool, "rows_per_second") for tool in ("FuxiCTR", "fmzoo"))
        rows.append([model, format_number(theirs), format_number(ours), format_ratio(ours / theirs)])
    fields = list(map(str, LAYER_FIELDS))
    layer = ["ns for each vector", *(format_number(results("FMLayer", "fmzoo", count)) for count in fields)]
    steps = format_table(["rows a second", "FuxiCTR", "fmzoo", "speed"], rows)
    return f"{steps}\n\n{format_table(['`FMLayer`, by fields', *fields], [layer])}"
