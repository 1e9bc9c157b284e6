"""The training function of the deep models: gradient descent, with target statistics where they lower the loss."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from fmzoo.core.codes import list_code_columns, name_crosses
from fmzoo.core.config import ModelConfig, TrainingConfig, apply_hyperparameters
from fmzoo.core.errors import escape_unprintable
from fmzoo.core.objective import Objective
from fmzoo.core.registry import STATISTICS_DEFAULTS
from fmzoo.core.schema import FeatureSchema
from fmzoo.models.base import FieldModel
from fmzoo.models.layers.statistics import FeatureSelection, TargetStatistics
from fmzoo.models.statistics.counting import OutOfFoldStatistics, count_labels
from fmzoo.models.statistics.selection import select_features
from fmzoo.models.training.dataset import Shard, ShardedDataset
from fmzoo.models.training.hardware import is_chief
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.search import MIN_RELATIVE_IMPROVEMENT, round_precision
from fmzoo.models.training.tensorboard import write_curves
from fmzoo.models.training.trainer import FitResult, TrainingInputs, WarmStart, train_by_gradient_descent

CLEAR_LEAD = 0.005  # A fraction of the loss.
# The fraction of the loss by which sampling error may separate two models, times the root of the validation row count.
SAMPLING_TOLERANCE = 0.5


def train_with_target_statistics(
    config: ModelConfig, inputs: TrainingInputs, warm_start: WarmStart | None, log_dir: str | None
) -> FitResult:
    """A `Trainer`. Unless `config` or a warm start decides, it uses the statistics if they lower the validation loss.

    Raises:
        InputError: If the model cannot be built for these fields.
        Diverged: If the loss diverges.
    """
    selection = inputs.selection if inputs.selection or warm_start else _select_features(config, inputs)
    if not selection:
        return _describe_selection(train_by_gradient_descent(config, inputs, warm_start, log_dir), inputs.schema)
    result = _train_on_selection(config, inputs, selection, warm_start)
    if not (warm_start or config.target_statistics):
        result = _compare_with_plain_model(result, config, inputs)
    if log_dir and is_chief():
        curves = result.report.learning_curves
        write_curves({"train": curves["training"], "validation": curves["validation"]}, log_dir)
    return result


def _select_features(config: ModelConfig, inputs: TrainingInputs) -> FeatureSelection | None:
    # The counts of a value that occurs once reveal its label, which an export of only weights must not.
    is_enabled = not inputs.schema.weights_only if config.target_statistics is None else config.target_statistics
    if not (is_enabled and inputs.codes and list_code_columns(inputs.schema)):
        return None
    return select_features(inputs.codes.take_first(len(inputs.train)), inputs.schema, config.spec.field_counts)


def _compare_with_plain_model(result: FitResult, config: ModelConfig, inputs: TrainingInputs) -> FitResult:
    """Returns `result`, or a model of all fields without statistics if that is as good.

    That model gets one trial with the hyperparameters of `result`, and a search only if it does not clearly lose.
    """
    selection = result.model.selection
    min_lead, clear_lead = MIN_RELATIVE_IMPROVEMENT, CLEAR_LEAD
    if selection and len(selection.field_indices) < len(inputs.schema.fields):
        # Pruning rests on all training rows, so the few validation rows overrule it only beyond their sampling error.
        min_lead = clear_lead = -SAMPLING_TOLERANCE / len(inputs.valid) ** 0.5
    # Both searches get a sample of the same size.
    defaults = replace(config.spec.training_defaults, max_sample_rows=STATISTICS_DEFAULTS.max_sample_rows)

    def train_plain_model(training: TrainingConfig) -> FitResult:
        return train_by_gradient_descent(config, replace(inputs, training=training), None, None, defaults)

    def has_lead(plain_result: FitResult, fraction: float) -> bool:
        return result.report.validation_loss < (1 - fraction) * plain_result.report.validation_loss

    plain_results, chosen = [], result.report.hyperparameters
    if inputs.training.l2 is None and inputs.training.prior_precision is None:
        # The best coefficient is assumed to be the same multiple of the default with and without statistics.
        precision = chosen["prior_precision"] * defaults.prior_precision / STATISTICS_DEFAULTS.prior_precision
        _, training = apply_hyperparameters(config, inputs.training, chosen)
        plain_results.append(train_plain_model(replace(training, prior_precision=round_precision(precision))))
    if not (plain_results and has_lead(plain_results[0], clear_lead)):
        plain_results.append(train_plain_model(inputs.training))
    plain_result = min(plain_results, key=lambda candidate: candidate.report.validation_loss)
    return result if has_lead(plain_result, min_lead) else _describe_selection(plain_result, inputs.schema)


def _train_on_selection(
    config: ModelConfig, inputs: TrainingInputs, selection: FeatureSelection, warm_start: WarmStart | None
) -> FitResult:
    """Trains on rows in the layout of `selection`, and returns a model that derives those from its input itself."""
    assert inputs.codes
    statistics = count_labels(
        inputs.codes,
        len(inputs.train),
        selection,
        Objective.from_task(**inputs.schema.task_arguments),
        inputs.previous_statistics,
        adds_previous_counts=inputs.adds_previous_counts,
    )
    selected_inputs = _apply_selection(inputs, selection, statistics)
    result = train_by_gradient_descent(config, selected_inputs, warm_start, None, STATISTICS_DEFAULTS)
    model = _attach_statistics(result.model, selection, statistics.layer, inputs)
    result = _describe_selection(result._replace(model=model), inputs.schema)
    if not inputs.adds_previous_counts:
        result.report.details["Statistics"].append("counted on these rows alone, since they overlap the last version's")
    return result


def _apply_selection(
    inputs: TrainingInputs, selection: FeatureSelection, statistics: OutOfFoldStatistics
) -> TrainingInputs:
    """Returns `inputs` with rows that have the features of `statistics`, and then the selected fields."""
    input_layout, feature_count = inputs.schema.layout, selection.feature_count
    layout = selection.build_layout(input_layout)
    feature_rows = inputs.vocabulary_size + np.arange(feature_count, dtype=np.int32)

    def load_shard(shard: Shard, start: int) -> Rows:
        rows, features = shard.load(), statistics.read_features(start, shard.row_count).reshape(shard.row_count, -1)
        indices, values = (
            input_layout.take_fields(entries, selection.field_indices, np) for entries in (rows.indices, rows.values)
        )
        return rows._replace(
            indices=np.hstack([np.broadcast_to(feature_rows, (shard.row_count, feature_count)), indices]),
            values=np.hstack([np.pad(features, [(0, 0), (0, feature_count - features.shape[1])]), values]),
        )

    def convert_dataset(dataset: ShardedDataset, first_stored_row: int) -> ShardedDataset:
        starts = accumulate((shard.row_count for shard in dataset.shards), initial=first_stored_row)
        added_width = layout.fixed_width - input_layout.fixed_width
        return ShardedDataset(
            [
                shard._replace(source=partial(load_shard, shard, start), row_width=shard.row_width + added_width)
                for shard, start in zip(dataset.shards, starts, strict=False)
            ]
        )

    slices = {index: layout.get_slice(position) for index, position in selection.field_positions.items()}
    return replace(
        inputs,
        train=convert_dataset(inputs.train, 0),
        valid=convert_dataset(inputs.valid, statistics.store.row_count - len(inputs.valid)),
        augment=inputs.augment.remap_fields(slices),
        applied_selection=selection,
    )


def _attach_statistics(
    trained_model: FieldModel, selection: FeatureSelection, layer: TargetStatistics, inputs: TrainingInputs
) -> FieldModel:
    """Returns a model with the weights of `trained_model` and `layer`, which takes rows in the schema's layout."""
    statistics = selection.get_config() | {"size": layer.size, "code_count": len(list_code_columns(inputs.schema))}
    model = type(trained_model)(**trained_model.get_config() | inputs.model_arguments, statistics=statistics)
    assert model.statistics
    weights = zip(
        [*model.network_weights, *model.statistics.weights], [*trained_model.weights, *layer.weights], strict=True
    )
    for weight, trained_weight in weights:
        weight.assign(trained_weight)
    return model


def _describe_selection(result: FitResult, schema: FeatureSchema) -> FitResult:
    """Adds the names of the crosses that have statistics, and of the fields that the model omits, to the report."""
    report, selection = result.report, result.model.selection
    names = name_crosses(selection.crosses, schema, selection.targets) if selection else []
    omitted_names = [field.name for field in schema.fields if selection and field.index not in selection.field_indices]
    lines = [", ".join(map(escape_unprintable, names[start : start + 4])) for start in range(0, len(names), 4)]
    omitted_line = f"{len(omitted_names)} of {len(schema.fields)} fields, which carry no detectable signal"
    return result._replace(
        report=replace(
            report,
            summary=report.summary | {"statistics": names, "omitted_fields": omitted_names},
            details=report.details | {"Statistics": lines, "Omitted": [omitted_line] * bool(omitted_names)},
            hyperparameters=report.hyperparameters | {"target_statistics": bool(names)},
        )
    )
