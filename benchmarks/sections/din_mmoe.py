"""The training steps of DIN and MMoE against FuxiCTR's, at their default sizes and with three layers of 400."""

from collections.abc import Iterator

import numpy as np
from jobs import Directories, Job, Measurements
from page import format_number, format_ratio, format_table
from processes import call_in_subprocess, call_peer, time_call
from results import Results
from shapes import (
    DIM,
    EXPERTS,
    FIELDS,
    HIDDEN,
    HISTORY_LENGTH,
    IDS_PER_FIELD,
    LABEL_COUNT,
    generate_batches,
    generate_histories,
)

CASES = {"din, 2 x 128": [128, 128], "din, 3 x 400": HIDDEN, "mmoe, 2 x 64": [64, 64], "mmoe, 3 x 400": HIDDEN}
STEPS, L2 = 16, 1e-5


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    for case, hidden in CASES.items():
        model = case.partition(",")[0]
        yield Job(case, "fmzoo", call_in_subprocess, time_steps, model, hidden)
        yield Job(case, "FuxiCTR", call_peer, "fuxi_din_mmoe.time_steps", model, hidden, STEPS)


def time_steps(name: str, hidden: list[int]) -> Measurements:
    """Returns the rows a second of the model's training step."""
    from fmzoo.models import DIN, MMoE
    from fmzoo.models.training.rows import Rows
    from fmzoo.models.training.step import SparseStep

    (ids, labels), size = generate_batches(STEPS), {"rows": FIELDS * IDS_PER_FIELD, "dim": DIM, "hidden": hidden}
    indices, values = ids + np.arange(FIELDS, dtype=np.int32) * IDS_PER_FIELD, np.ones(ids.shape, np.float32)
    if name == "din":
        model = DIN(**size, fields=[1] * FIELDS + [HISTORY_LENGTH], sequences=[FIELDS], candidate=0)
        histories = generate_histories(STEPS)
        history_values = (histories > 0) / np.count_nonzero(histories, axis=1)[:, None]
        rows = Rows(np.hstack([indices, histories]), np.hstack([values, history_values], dtype=np.float32), labels)
    else:
        model = MMoE(**size, fields=[1] * FIELDS, task=["binary"] * LABEL_COUNT, experts=EXPERTS)
        rows = Rows(indices, values, np.column_stack([np.roll(labels, shift) for shift in range(LABEL_COUNT)]))
    train, rates = SparseStep(model, L2).train, np.full(STEPS, 1e-3)
    train(rows, rates)  # Tracing and first allocations are not timed.
    return {"rows_per_second": len(labels) / time_call(train, rows, rates)}


def format_results(results: Results) -> str:
    rows = []
    for case in CASES:
        peer_rate, rate = (results(case, tool, "rows_per_second") for tool in ("FuxiCTR", "fmzoo"))
        rows.append([case, format_number(peer_rate), format_number(rate), format_ratio(rate / peer_rate)])
    return format_table(["rows a second", "FuxiCTR", "fmzoo", "speed"], rows)
