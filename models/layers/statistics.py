"""The layers that look up a label's statistics by the values of a column or of a cross of columns, and embed them."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from fmzoo.core.layout import FieldLayout
from fmzoo.core.objective import Objective
from fmzoo.core.tasks import TaskName, get_labelled_task
from fmzoo.models.layers.embedding import FieldEmbedding
from fmzoo.models.layers.shapes import Shape, Tensor

PRIOR_WEIGHTS = (2, 20)  # The number of rows with the overall mean that each smoothed mean adds.
FEATURE_COUNT = len(PRIOR_WEIGHTS) + 2
MAX_FEATURE = 8  # It limits the effect of an outlier among a regression's labels.
# A key's leading bits are the index of its cross, so each cross has one range of the sorted keys.
CROSS_BITS, HASH_BITS = 6, 26
MAX_CROSSES = 2**CROSS_BITS
HASH_MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F], np.uint32).view(np.int32)
MAX_CROSS_ORDER = len(HASH_MULTIPLIERS)

Cross = tuple[int, ...]  # The indices of one or more columns of the codes.


class FeatureSelection(NamedTuple):
    """What a model with target statistics embeds: the fields of the statistics, and then some of its input's.

    Attributes:
        crosses: Those that get statistics.
        crosses_per_field: How many of them share a field.
        field_indices: The input fields that the model uses, in ascending order. They include all lists.
        targets: For each cross, the index of the output whose labels it counts, in ascending order; empty for zeros.
    """

    crosses: Sequence[Cross]
    crosses_per_field: int
    field_indices: Sequence[int]
    targets: Sequence[int] = ()

    @property
    def statistics_field_count(self) -> int:
        return -(-len(self.crosses) // self.crosses_per_field)

    @property
    def feature_count(self) -> int:
        """The number of entries of the statistics' fields, including those that pad the last."""
        return self.statistics_field_count * self.crosses_per_field * FEATURE_COUNT

    @property
    def feature_scale(self) -> float:
        """The factor on the features. A shared field needs more weight beside the fields of the columns."""
        return self.crosses_per_field**0.5

    @property
    def field_positions(self) -> dict[int, int]:
        """The index among the embedded fields of each of `field_indices`."""
        return {index: position for position, index in enumerate(self.field_indices, self.statistics_field_count)}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "FeatureSelection":
        """Reads the result of `get_config`, and ignores any other keys."""
        crosses = [tuple(cross) for cross in config["crosses"]]
        return cls(crosses, config["crosses_per_field"], list(config["field_indices"]), tuple(config["targets"]))

    def get_config(self) -> dict[str, Any]:
        """Returns the attributes under their stored keys."""
        return {
            "crosses": self.crosses,
            "crosses_per_field": self.crosses_per_field,
            "field_indices": self.field_indices,
            "targets": self.targets,
        }

    def build_layer(self, size: int, objective: Objective, **kwargs: Any) -> "TargetStatistics":
        """Returns the unfitted layer of `size` keys that computes the crosses' features."""
        tasks = [task.name for task in objective.tasks]
        return TargetStatistics(self.crosses, size, tasks, self.feature_scale, self.targets, **kwargs)

    def build_layout(self, input_layout: FieldLayout) -> FieldLayout:
        """Returns the layout of a row that has the statistics' features and the entries of `field_indices`."""
        layout = input_layout.select_fields(self.field_indices)
        return layout.prepend_fields(self.statistics_field_count, self.crosses_per_field * FEATURE_COUNT)


def hash_cross(codes: Sequence[Tensor], cross_indices: Any) -> Tensor:
    """Returns the int32 keys of the crosses at `cross_indices`, from the int32 `codes` of each of their members."""
    hashes = sum(ops.multiply(member, factor) for member, factor in zip(codes, HASH_MULTIPLIERS, strict=False))
    range_centers = (np.asarray(cross_indices) - (MAX_CROSSES - 1) / 2) * 2**HASH_BITS
    return ops.add(ops.right_shift(hashes, CROSS_BITS), range_centers.astype(np.int32))


def compute_features(counts: Tensor, sums: Tensor, label_mean: Any, task: TaskName) -> Tensor:
    """Returns the `FEATURE_COUNT` uncentered features, on a new last axis. See `TargetStatistics`."""
    compute_logits = get_labelled_task(task).compute_logits
    logits = [compute_logits(label_mean + sums / (counts + weight), ops) for weight in PRIOR_WEIGHTS]
    return ops.stack([*logits, ops.log1p(counts) / 2, 1 / (1 + counts)], axis=-1)


@keras.saving.register_keras_serializable(package="fmzoo")
class TargetStatistics(keras.Layer):
    """Target encoding: maps int32 codes `(batch, columns)` to label statistics `(batch, crosses, FEATURE_COUNT)`.

    Let n be the weight of the training rows that share a row's values of one cross, s the sum of their weighted
    differences from the mean label r, and `link` the task's link function. The features are `link(r + s / (n + a))`
    for each a in `PRIOR_WEIGHTS`, `log(1 + n) / 2` and `1 / (1 + n)`, each minus its mean in training, times
    `scale`.

    Args:
        crosses: For each statistic, the one to `MAX_CROSS_ORDER` columns by whose codes it groups the rows.
        size: The number of stored keys, over all crosses.
        task: The type of the label, or that of each of several. A regression's labels are standardized.
        scale: The factor on all features.
        targets: With several labels, the index of each cross's, in ascending order.

    Attributes:
        keys: The sorted results of `hash_cross`, `(size,)`.
        totals: n and s for each key, `(size, 2)`.
        feature_means: `(crosses, FEATURE_COUNT)`.
        label_scaling: For each label: r, and the center and the scale that standardized the labels.
    """

    def __init__(
        self,
        crosses: Sequence[Sequence[int]],
        size: int,
        task: TaskName | Sequence[TaskName] = "binary",
        scale: float = 1,
        targets: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.crosses, self.size, self.scale = [tuple(map(int, cross)) for cross in crosses], size, scale
        self.tasks, self.targets = [task] if isinstance(task, str) else list(task), list(targets) or [0] * len(crosses)

        def add_zeros(name: str, *shape: int, dtype: str = "float32") -> keras.Variable:
            return self.add_weight(name=name, shape=shape, initializer="zeros", dtype=dtype, trainable=False)

        self.keys, self.totals = add_zeros("keys", size, dtype="int32"), add_zeros("totals", size, 2)
        self.feature_means = add_zeros("feature_means", len(crosses), FEATURE_COUNT)
        self.label_scaling = add_zeros("label_scaling", len(self.tasks), 3)
        self.built = True

    def call(self, codes: Tensor) -> Tensor:
        # A cross of a lower order takes a column of zeros for each member that it lacks.
        members = np.full((max(map(len, self.crosses)), len(self.crosses)), codes.shape[1], np.int32)
        for index, cross in enumerate(self.crosses):
            members[: len(cross), index] = cross
        codes = ops.transpose(ops.pad(codes, [(0, 0), (0, 1)]))
        cross_indices = np.arange(len(self.crosses))[:, None]
        keys = ops.reshape(hash_cross([ops.take(codes, rows, axis=0) for rows in members], cross_indices), [-1])
        positions = ops.minimum(ops.searchsorted(self.keys, keys), self.size - 1)
        is_found = ops.cast(ops.equal(ops.take(self.keys, positions, axis=0), keys), "float32")
        totals = ops.transpose(ops.take(self.totals, positions, axis=0)) * is_found
        counts, sums = (ops.transpose(ops.reshape(totals[index], (len(self.crosses), -1))) for index in (0, 1))
        features = [
            compute_features(
                counts[:, start:end], sums[:, start:end], self.label_scaling[target, 0], self.tasks[target]
            )
            for target in sorted(set(self.targets))
            for start, end in [(bisect_left(self.targets, target), bisect_right(self.targets, target))]
        ]
        return self.normalize_features(ops.concatenate(features, axis=1))

    def normalize_features(self, features: Tensor) -> Tensor:
        """Centers, clips and scales the results of `compute_features`."""
        return self.scale * ops.clip(ops.subtract(features, self.feature_means), -MAX_FEATURE, MAX_FEATURE)

    def find_key_range(self, cross_index: int) -> slice:
        """Returns the rows of `keys` and `totals` that belong to the cross at `cross_index`."""
        cross_indices = (ops.convert_to_numpy(self.keys) >> HASH_BITS) + MAX_CROSSES // 2
        return slice(*map(int, np.searchsorted(cross_indices, [cross_index, cross_index + 1])))

    def compute_output_shape(self, codes_shape: Shape) -> Shape:
        return (codes_shape[0], len(self.crosses), FEATURE_COUNT)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "crosses": self.crosses,
            "size": self.size,
            "task": self.tasks,
            "scale": self.scale,
            "targets": self.targets,
        }


@keras.saving.register_keras_serializable(package="fmzoo")
class StatisticsEmbedding(FieldEmbedding):
    """A `FieldEmbedding` that also takes the `features` of `TargetStatistics`, and returns the fields of `selection`.

    The table's last rows are one for each feature, and a field's embedding is the sum of its features times their
    rows. Training gives a plain `FieldEmbedding` the same features as entries.

    Args:
        selection: The configuration of a `FeatureSelection`.
        **kwargs: The arguments of `FieldEmbedding`, with `widths`.
    """

    def __init__(self, selection: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.selection = FeatureSelection.from_config(selection)

    def call(self, indices: Tensor, values: Tensor, features: Tensor) -> Any:  # type: ignore[override]
        assert self.layout
        selection, field_count = self.selection, self.selection.statistics_field_count
        features = ops.reshape(features, (-1, len(selection.crosses) * FEATURE_COUNT))
        features = ops.pad(features, [(0, 0), (0, selection.feature_count - features.shape[1])])
        pooled = ops.einsum(
            "bfw,fwd->bfd",
            ops.reshape(features, (-1, field_count, field_width := selection.feature_count // field_count)),
            ops.reshape(self.get_feature_rows(), (field_count, field_width, -1)),
        )
        indices, values = (self.layout.take_fields(array, selection.field_indices, ops) for array in (indices, values))
        weights, vectors = self.look_up_fields(indices, values, self.layout.select_fields(selection.field_indices))
        return ops.concatenate([pooled[..., -1], weights], axis=1), ops.concatenate([pooled[..., :-1], vectors], axis=1)

    def get_feature_rows(self) -> Tensor:
        """Returns the table's rows for the features, including those that pad the last field."""
        return ops.take(self.table, np.arange(self.rows - self.selection.feature_count, self.rows), axis=0)

    def compute_output_shape(self, indices_shape: Shape, features_shape: Any) -> Any:  # type: ignore[override]
        shape = (indices_shape[0], self.selection.statistics_field_count + len(self.selection.field_indices))
        return shape, (*shape, self.dim)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"selection": self.selection.get_config()}
