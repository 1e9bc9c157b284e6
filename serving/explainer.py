"""The terms of the signature `explain`."""

from collections.abc import Mapping

import tensorflow as tf

from fmzoo.core.codes import name_crosses
from fmzoo.core.schema import FeatureSchema
from fmzoo.models import FieldModel
from fmzoo.models.contributions import build_contribution_model, compute_cross_contributions
from fmzoo.serving.embedding import Embeddings
from fmzoo.serving.signature_names import format_term_name
from fmzoo.transform.graph import EncodedGroup

PARENT_TERM = "parent labels"  # What a label's logit loses by being conditional on its parents.


class Explainer:
    """Decomposes each logit of `model` into additive terms.

    Attributes:
        term_names: With several logits, the terms are repeated for each, and end with its name.
    """

    def __init__(self, model: FieldModel, schema: FeatureSchema) -> None:
        self.model, self.schema = model, schema
        terms, self.contribution_model = build_contribution_model(model)
        names = [format_term_name(term, [field.name for field in schema.fields]) for term in terms]
        if selection := model.selection:
            names += [f"statistics of {name}" for name in name_crosses(selection.crosses, schema, selection.targets)]
        names += [PARENT_TERM] * any(schema.label_parents.values())
        self.term_names = [f"{name}_{output}" for output in schema.output_names for name in names] or names

    def compute_contributions(
        self, groups: Mapping[str, EncodedGroup], embeddings: Embeddings, logits: tf.Tensor
    ) -> tf.Tensor:
        """Returns `(batch, len(term_names))` for the rows of `groups`, with their `embeddings` and `logits`."""
        contributions = self.contribution_model(tuple(embeddings))
        if self.model.statistics:
            codes = tf.concat([encoded.codes for encoded in groups.values()], axis=1)
            contributions = tf.concat([contributions, compute_cross_contributions(self.model, codes)], axis=1)
        if any((parents := self.schema.label_parents).values()):
            has_parents = [float(bool(parents.get(name))) for name in self.schema.label_names]
            remainders = (logits - tf.reduce_sum(contributions, axis=1)) * has_parents
            contributions = tf.concat([contributions, remainders[:, None]], axis=1)
        return tf.reshape(tf.transpose(contributions, [0, 2, 1]), (-1, len(self.term_names)))
