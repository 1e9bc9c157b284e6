"""Selects the crosses that get target statistics, and a wide table's fields, by boosting leave-one-out terms."""

import heapq
import math
from collections.abc import Sequence
from functools import reduce
from itertools import combinations, islice

import numpy as np
import tensorflow as tf

from fmzoo.core.codes import CodeColumn, list_code_columns
from fmzoo.core.objective import Objective
from fmzoo.core.schema import FeatureSchema, Field
from fmzoo.core.tasks import LabelledTask
from fmzoo.models.layers.statistics import MAX_CROSS_ORDER, MAX_CROSSES, Cross, FeatureSelection
from fmzoo.models.statistics.store import LABEL, MAX_TARGETS, ROW_HASH, TIME, WEIGHT, CodeStore
from fmzoo.models.training.crosses import (
    CODES_SPEC,
    FLOATS_SPEC,
    compute_gains,
    compute_line_search,
    cross_codes,
    fit_leave_one_out_term,
)
from fmzoo.models.training.rows import Rows

MAX_SAMPLE_ROWS, MAX_SAMPLE_CODES = 2**17, 2**25
MAX_SINGLE_COLUMNS, MAX_SELECTED_CROSSES = 32, 16
MAX_CROSSED_COLUMNS, MAX_TRIPLES = 32, 300
MIN_ID_CARDINALITY = 21
MAX_ROWS_PER_VALUE = 2000  # With more, a column's embeddings learn all that its statistics hold.
MIN_CARDINALITY_TO_BIN = 65  # Of an integer column, which is otherwise crossed by its exact values alone.
# On noise, a leave-one-out gain is about twice a squared z-score. Unless some term has more than the best of many
# noise terms would, nothing is selected.
MIN_CROSS_GAIN, MIN_COLUMN_GAIN, MIN_FIELD_GAIN, MIN_STRONG_CROSS_GAIN, SIGNIFICANT_GAIN = 2, 9, 15, 25, 40
MIN_FIELDS_TO_PRUNE, MAX_ROWS_PER_SAMPLED_ROW = 40, 2
# A cross keeps its members in a pruned table only with this fraction of the best gain. After shrinkage, a strong
# cross's extension by a column of noise has up to about half of that.
MIN_MEMBER_GAIN_FRACTION = 0.3
CROSSES_PER_SHARED_FIELD, MAX_UNPOOLED_ROWS, MAX_UNPOOLED_CROSSES_PER_FIELD = 4, 100_000, 1.25
PRIOR_ROWS = 50  # A term's L2 coefficient is the Hessian of this many typical rows.
COLUMN_PASSES, COLUMN_SHRINKAGE, CROSS_SHRINKAGE, MAX_STEP_SIZE = 2, 0.6, 0.7, 2
LATER_FRACTION = 0.25  # Under a time split, a term's gain is that on these rows, and it is fitted to the others.


def select_features(
    store: CodeStore, schema: FeatureSchema, field_counts: range | None = None
) -> FeatureSelection | None:
    """Selects the informative and the high-cardinality columns, and then the crosses that add most to all columns.

    If most fields of a wide table carry no signal, the selection leaves them out, and has only strong crosses. Each
    of several labels or classes gets its own crosses, and a field is left out only if it informs none.

    Args:
        store: The training rows.
        schema: What their columns and their labels are.
        field_counts: The numbers of fields that the model accepts, or None for any.

    Returns:
        None if no gain is significant.
    """
    tasks = Objective.from_task(**schema.task_arguments).tasks[:MAX_TARGETS]
    crosses, targets, fields = list[Cross](), list[int](), set[Field]()
    for target, task in enumerate(tasks):
        target_crosses, target_fields = _select_for_target(
            store.select_target(target), schema, task, MAX_CROSSES // len(tasks)
        )
        crosses, targets, fields = (
            crosses + target_crosses,
            targets + [target] * len(target_crosses),
            fields | target_fields,
        )
    selection = _assign_fields(crosses, fields, schema, store.row_count, field_counts)
    return (
        selection._replace(targets=tuple(targets[: len(selection.crosses)]))
        if selection and any(targets)
        else selection
    )


def _select_for_target(
    store: CodeStore, schema: FeatureSchema, task: LabelledTask, max_count: int
) -> tuple[list[Cross], set[Field]]:
    """Returns at most `max_count` crosses for the label of `store`, and the fields that it needs; or neither."""
    columns = list_code_columns(schema)
    indices, scored_indices = _sample_rows(store, min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CODES // len(columns)))
    if not (is_present := store.take_rows(WEIGHT, indices) > 0).any():
        return [], set()
    booster = _Booster(store, indices[is_present], scored_indices, len(columns), task)
    candidates = _list_candidate_columns(columns, booster.cardinalities)
    marginal_gains = compute_gains(booster.compute_gain, [(index,) for index in candidates])
    gains = dict.fromkeys(candidates, -np.inf)
    for index in candidates * COLUMN_PASSES:
        gains[index] = max(gains[index], booster.add_term((index,), COLUMN_SHRINKAGE))
    informative_fields = {
        columns[index].field
        for index, marginal_gain in zip(candidates, marginal_gains, strict=True)
        if max(gains[index], marginal_gain) >= MIN_FIELD_GAIN
    }
    informative_fields |= {field for field in schema.fields if field.is_list or field.column.name in schema.key_names}
    informative_fields |= set(schema.select_fields("sequence"))
    is_pruned = (
        len(schema.fields) >= max(MIN_FIELDS_TO_PRUNE, 2 * len(informative_fields))
        # A small sample would miss the weak signals that all rows can learn.
        and store.row_count <= MAX_ROWS_PER_SAMPLED_ROW * len(indices)
    )

    def needs_statistics(index: int) -> bool:
        is_id = booster.cardinalities[index] >= MIN_ID_CARDINALITY and not columns[index].is_binned
        if is_pruned:
            is_candidate = is_id and gains[index] >= MIN_COLUMN_GAIN and columns[index].field in informative_fields
        else:  # The statistics of weak ids help together, though each has no significant gain.
            is_candidate = is_id or gains[index] >= MIN_COLUMN_GAIN
        return is_candidate and store.row_count < MAX_ROWS_PER_VALUE * booster.cardinalities[index]

    candidates.sort(key=lambda index: -gains[index])
    min_gain = MIN_STRONG_CROSS_GAIN if is_pruned else MIN_CROSS_GAIN
    cross_gains = _boost_crosses(
        booster, candidates[:MAX_CROSSED_COLUMNS], columns, min_gain, min(max_count // 3, MAX_SELECTED_CROSSES)
    )
    if max([0, *gains.values(), *cross_gains.values()]) < SIGNIFICANT_GAIN:
        return [], set()
    single_columns = list(filter(needs_statistics, candidates))[: min(max_count - len(cross_gains), MAX_SINGLE_COLUMNS)]
    crosses = [*((index,) for index in single_columns), *cross_gains]
    fields = set(schema.fields)
    if is_pruned:
        min_member_gain = MIN_MEMBER_GAIN_FRACTION * max(cross_gains.values(), default=0)
        members = {index for cross, gain in cross_gains.items() if gain >= min_member_gain for index in cross}
        crosses = crosses or [(candidates[0],)]  # Only a model with a statistic can omit fields.
        fields = informative_fields | {columns[index].field for index in members}
        crosses = [cross for cross in crosses if fields.issuperset(columns[index].field for index in cross)]
    return crosses, fields


def _assign_fields(
    crosses: list[Cross], fields: set[Field], schema: FeatureSchema, row_count: int, field_counts: range | None
) -> FeatureSelection | None:
    """Returns the selection of `fields` and of the `crosses` that fit within `field_counts`, or None if none do."""
    if field_counts:
        crosses = crosses[: max(field_counts[-1] - len(fields), 0) * CROSSES_PER_SHARED_FIELD]
    # A field for each cross is more accurate, where training and serving can afford it.
    is_unpooled = (
        not field_counts
        and row_count <= MAX_UNPOOLED_ROWS
        and len(crosses) <= MAX_UNPOOLED_CROSSES_PER_FIELD * len(schema.fields)
    )
    crosses_per_field = 1 if is_unpooled else CROSSES_PER_SHARED_FIELD
    return FeatureSelection(crosses, crosses_per_field, sorted(field.index for field in fields)) if crosses else None


def _list_candidate_columns(columns: Sequence[CodeColumn], cardinalities: Sequence[int]) -> list[int]:
    """Returns the indices of `columns`, without the constant ones and the bins of an integer of few values."""
    low_cardinality_fields = {
        column.field
        for column, cardinality in zip(columns, cardinalities, strict=True)
        if not column.is_binned and cardinality < MIN_CARDINALITY_TO_BIN
    }
    return [
        index
        for index, column in enumerate(columns)
        if cardinalities[index] > 1 and not (column.is_binned and column.field in low_cardinality_fields)
    ]


def _boost_crosses(
    booster: "_Booster", members: list[int], columns: Sequence[CodeColumn], min_gain: float, max_count: int
) -> dict[Cross, float]:
    """Selects among the pairs and some triples of `members`, and each selected cross's extensions by one of them.

    A gain rarely grows as terms are added, so only the leading candidate's is recomputed (lazy greedy selection).

    Returns:
        The gain of each selected cross, in the order of selection.
    """
    selected: dict[Cross, float] = {}
    queue: list[tuple[float, Cross, int]] = []  # The negated gain, and how many crosses were selected before it.
    offered: set[Cross] = set()

    def offer_crosses(crosses: set[Cross]) -> None:
        candidates = [
            cross
            for cross in sorted(crosses - offered)
            if len({columns[index].field for index in cross}) == len(cross) <= MAX_CROSS_ORDER
        ]
        offered.update(candidates)
        for cross, gain in zip(candidates, compute_gains(booster.compute_gain, candidates), strict=True):
            heapq.heappush(queue, (-gain, cross, len(selected)))

    # A triple may have no informative pair to extend. Only one whose values repeat can be informative itself.
    triples = (
        tuple(sorted((*pair, members[end])))
        for end in range(2, len(members))
        for pair in combinations(members[:end], 2)
        if math.prod(booster.cardinalities[index] for index in (*pair, members[end])) < len(booster.labels)
    )
    offer_crosses({*combinations(sorted(members), 2), *islice(triples, MAX_TRIPLES)})
    while queue and len(selected) < max_count:
        negated_gain, cross, selected_count = heapq.heappop(queue)
        if selected_count < len(selected):
            heapq.heappush(queue, (-booster.compute_gain(cross), cross, len(selected)))
        elif -negated_gain >= min_gain:
            selected[cross] = booster.add_term(cross, CROSS_SHRINKAGE)
            offer_crosses({tuple(sorted({*cross, index})) for index in members})
        else:
            break
    return selected


def _sample_rows(store: CodeStore, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted indices of a sample, and those of its rows on which gains are measured.

    The sample is uniform or, under a time split, the latest rows and the strictly earlier ones that precede them.
    """
    if not store.has_times:
        indices = np.sort(store.find_lowest_rows(ROW_HASH, row_count, np.positive))
        return indices, indices
    later_count = math.ceil(LATER_FRACTION * min(row_count, store.row_count))
    later_indices = np.sort(store.find_lowest_rows(TIME, later_count, np.negative))
    start_time = store.take_rows(TIME, later_indices).min()
    earlier_indices = store.find_lowest_rows(
        TIME, row_count - later_count, lambda times: np.where(times < start_time, -times, np.inf)
    )
    return np.union1d(earlier_indices, later_indices), later_indices


class _Booster:
    """A logit for each of the rows `indices` of `store`. Gains are measured on those in `scored_indices`."""

    def __init__(
        self, store: CodeStore, indices: np.ndarray, scored_indices: np.ndarray, column_count: int, task: LabelledTask
    ) -> None:
        # A row's copies would predict its label, even with the row left out.
        indices = np.sort(indices[np.unique(store.take_rows(ROW_HASH, indices), return_index=True)[1]])
        self.codes = [tf.unique(store.take_rows(column, indices)).idx for column in range(column_count)]
        self.cardinalities = [int(tf.reduce_max(codes)) + 1 for codes in self.codes]
        rows = Rows(indices, indices, store.take_rows(LABEL, indices), store.take_rows(WEIGHT, indices))
        _, mean, variance = rows.compute_label_moments()
        center, scale = task.compute_label_scaling(mean, variance)
        self.task, self.labels = task, ((rows.labels - center) / scale).astype(np.float32)
        self.weights = rows.normalize_weights().weights_or_ones
        self.logits = tf.fill([len(indices)], task.compute_baseline_logit((mean - center) / scale))
        self.is_scored = tf.constant(np.isin(indices, scored_indices), tf.float32)
        self.is_fitted = 1 - self.is_scored if store.has_times else self.is_scored
        self._update_derivatives()
        self.l2 = PRIOR_ROWS * tf.reduce_mean(self.h)

    def compute_gain(self, cross: Cross) -> float:
        """Returns the gain of the term of `cross`."""
        return float(self._fit_term(cross)[1])

    def add_term(self, cross: Cross, shrinkage: float) -> float:
        """Adds `shrinkage` times the term of `cross` to the logits, and returns its gain."""
        term, gain = self._fit_term(cross)
        self.logits += shrinkage * term
        self._update_derivatives()
        return float(gain)

    def _fit_term(self, cross: Cross) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.device("CPU"):  # A GPU's sums are not deterministic, and all workers must select the same crosses.
            codes = reduce(_cross_codes, [self.codes[index] for index in cross])
            return _fit_scaled_term(codes, self.g, self.h, self.is_fitted, self.is_scored, self.l2)

    def _update_derivatives(self) -> None:
        """Sets `g` and `h`, divided by the noise variance so that gains have one scale for all labels."""
        g, h = self.task.compute_derivatives(self.logits, self.labels, self.weights, tf.math)
        noise_variance = tf.maximum(tf.reduce_sum(g * g) / tf.reduce_sum(h), 1e-6)
        self.g, self.h = g / noise_variance, h / noise_variance


_cross_codes = tf.function(cross_codes, input_signature=[CODES_SPEC] * 2, autograph=False)


@tf.function(input_signature=[CODES_SPEC, *[FLOATS_SPEC] * 4, tf.TensorSpec((), tf.float32)], autograph=False)
def _fit_scaled_term(
    codes: tf.Tensor, g: tf.Tensor, h: tf.Tensor, is_fitted: tf.Tensor, is_scored: tf.Tensor, l2: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the term that the rows of `is_fitted` give, scaled for those of `is_scored`, and its gain there."""
    term = fit_leave_one_out_term(codes, g * is_fitted, h * is_fitted, l2)
    step_size, gain = compute_line_search(term * is_scored, g, h)
    return term * tf.clip_by_value(step_size, 0, MAX_STEP_SIZE), gain
