"""Converts a model's logits to the named outputs of its signatures."""

import tensorflow as tf

from fmzoo.core.schema import FeatureSchema
from fmzoo.core.tasks import get_task
from fmzoo.serving.metadata import PredictionRanges


def build_outputs(logits: tf.Tensor, schema: FeatureSchema, ranges: PredictionRanges) -> dict[str, tf.Tensor]:
    """Returns each label's `prediction` and its logit, `score`, from `logits` whose last axis is the model's outputs.

    In a multiclass task they are the most probable class and all logits, and each class has its probability too.
    """
    if schema.classes:
        probabilities = tf.unstack(get_task(schema.task).compute_predictions(logits, tf.math), len(schema.classes), -1)
        predictions = [tf.gather(schema.classes, tf.argmax(logits, axis=-1)), *probabilities]
        return dict(zip(schema.prediction_keys, predictions, strict=True)) | {"score": logits}
    outputs = {}
    for label_schema, scores in zip(schema.label_schemas, tf.unstack(logits, len(schema.label_names), -1), strict=True):
        outputs[schema.get_output_key("prediction", label_schema.label)] = compute_predictions(
            scores, label_schema, ranges
        )
        outputs[schema.get_output_key("score", label_schema.label)] = scores
    return outputs


def compute_predictions(logits: tf.Tensor, label_schema: FeatureSchema, ranges: PredictionRanges) -> tf.Tensor:
    """Returns the inverse link of one label's `logits`, clipped to its rating scale if it has one."""
    predictions = get_task(label_schema.task).compute_predictions(logits, tf.math)
    return tf.clip_by_value(predictions, *ranges[label_schema.label]) if label_schema.label in ranges else predictions
