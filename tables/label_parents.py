"""Finds the binary labels that can be positive only if another is, as a purchase needs a click."""

from collections.abc import Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

import numpy as np

from fmzoo.core.errors import InputError, format_list, quote_value
from fmzoo.core.schema import FeatureSchema
from fmzoo.core.tasks import get_task
from fmzoo.tables.casts import build_label_casts
from fmzoo.tables.reader import read_cast_batches
from fmzoo.tables.table import Table

# The absence of a counterexample is evidence only if independent labels would have this many.
MIN_EXPECTED_COUNTEREXAMPLES = 10


def infer_label_parents(tables: Sequence[Table], schema: FeatureSchema) -> dict[str, tuple[str, ...]]:
    """Returns `schema.label_parents`, with the inferred parents of each label that it leaves out.

    Raises:
        InputError: If it relates a column that is not a binary label, or has a cycle.
    """
    names = [label_schema.label for label_schema in schema.label_schemas if get_task(label_schema.task).is_binary]
    for child, parents in schema.label_parents.items():
        for name in {child, *parents} - set(names if parents else schema.label_names):
            raise InputError(f"label_parents names {quote_value(name)}, which is not a binary label; remove it")
    is_fully_declared = schema.label_parents.keys() >= set(names)  # As in a warm start, which saves a pass.
    label_parents = ({} if is_fully_declared else _find_parents(tables, schema, names)) | schema.label_parents
    try:
        TopologicalSorter(label_parents).prepare()
    except CycleError as error:
        raise InputError(
            f"label_parents has the cycle {format_list(error.args[1])}; give one of them no parents"
        ) from None
    return label_parents


def _find_parents(tables: Sequence[Table], schema: FeatureSchema, names: list[str]) -> dict[str, tuple[str, ...]]:
    """Returns the parents among the binary labels `names`. A pair is judged on the rows that have both."""
    if len(names) < 2:
        return {}
    # The number of rows for each pair of a label and its value, 0 or 1.
    counts = np.zeros((2 * len(names), 2 * len(names)))
    for table in tables:
        for batch in read_cast_batches(table, build_label_casts(table, replace(schema, weight=None, group=None))):
            indicators = np.array([np.asarray(batch[name]) == value for name in names for value in (0, 1)], float)
            counts += indicators @ indicators.T

    def is_parent(parent: int, child: int) -> bool:
        table = counts[2 * parent : 2 * parent + 2, 2 * child : 2 * child + 2]
        expected_count = table[0].sum() * table[:, 1].sum() / max(table.sum(), 1)
        return not table[0, 1] and expected_count >= MIN_EXPECTED_COUNTEREXAMPLES

    # A parent has the higher positive rate, or is named first, so that there is no cycle.
    negative_counts, positive_counts = counts.diagonal().reshape(-1, 2).T
    order = np.argsort(negative_counts / (negative_counts + positive_counts), kind="stable")
    parents = {
        names[child]: tuple(names[parent] for parent in order[:rank] if is_parent(parent, child))
        for rank, child in enumerate(order)
    }
    return {name: parent_names for name, parent_names in parents.items() if parent_names}
