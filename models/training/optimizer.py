"""The optimizer, for every device: lazy row-wise RMSprop for the embedding table, and Adam for the dense weights.

With g the gradient of the batch's mean weighted loss, a table row w that was last updated n steps ago becomes

    g += l2 * n * w
    m = RMSPROP_DECAY * m + (1 - RMSPROP_DECAY) * mean(g^2)        (mean(g^2) itself while m is 0)
    w -= learning_rate * learning_rate_multiplier * g / sqrt(m + RMSPROP_EPSILON)

The factor n gives a rare id the weight decay of a dense update at every step. A row's embedding and its linear weight
have separate second moments m, because a shared one would stall a small embedding. They also have separate learning
rate multipliers and L2 coefficients.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

RMSPROP_DECAY = 0.99  # Applied at each update of a row, not at each step.
RMSPROP_EPSILON = 1e-16
ADAM_PARAMETERS = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-7}

# A packed row holds an id's parameters and optimizer state contiguously: the embedding, then these scalar columns.
# In each pair of columns, the embedding's comes before the linear weight's.
SCALAR_COLUMN_COUNT = 8
LINEAR_WEIGHT_COLUMN = -8
MOMENT_COLUMNS = slice(-7, -5)
LAST_UPDATE_COLUMN = -5
MULTIPLIER_COLUMNS = slice(-4, -2)
L2_COLUMNS = slice(-2, None)
PARAMETER_COLUMNS = slice(-7)  # The model's table row: the embedding and the linear weight.


class ParameterGroup(NamedTuple):
    """The embeddings or the linear weights of some table rows. All attributes but `values` have shape `(rows, 1)`."""

    values: tf.Tensor
    second_moment: tf.Tensor
    learning_rate_multiplier: tf.Tensor
    l2: tf.Tensor

    def apply_gradient(
        self, gradient: tf.Tensor, learning_rate: tf.Tensor, steps_since_update: tf.Tensor
    ) -> "ParameterGroup":
        """Returns the group after one RMSprop update with `gradient`, which excludes the L2 term."""
        gradient += self.l2 * steps_since_update * self.values
        mean_square = tf.reduce_sum(tf.square(gradient), axis=1, keepdims=True) / max(self.values.shape[1], 1)
        moment = mean_square + RMSPROP_DECAY * tf.sign(self.second_moment) * (self.second_moment - mean_square)
        step_size = learning_rate * self.learning_rate_multiplier * tf.math.rsqrt(moment + RMSPROP_EPSILON)
        return self._replace(values=self.values - step_size * gradient, second_moment=moment)


class TableRows(NamedTuple):
    """Rows of the embedding table with their optimizer state."""

    embeddings: ParameterGroup
    linear_weights: ParameterGroup
    last_update_step: tf.Tensor

    @classmethod
    def from_packed(cls, packed: tf.Tensor) -> "TableRows":
        """Splits `packed`, of shape `(rows, dim + SCALAR_COLUMN_COUNT)`, into its columns."""
        embeddings, scalars = tf.split(packed, [packed.shape[1] - SCALAR_COLUMN_COUNT, SCALAR_COLUMN_COUNT], axis=1)
        linear_weights, *columns = (column[:, None] for column in tf.unstack(tf.transpose(scalars)))
        last_update_step = columns.pop(LAST_UPDATE_COLUMN)
        return cls(
            ParameterGroup(embeddings, *columns[0::2]), ParameterGroup(linear_weights, *columns[1::2]), last_update_step
        )

    def to_packed(self) -> tf.Tensor:
        """Returns the tensor that `from_packed` takes."""
        (embeddings, linear_weights), moments, multipliers, l2 = zip(self.embeddings, self.linear_weights, strict=True)
        scalars = stack_columns(linear_weights, *moments, self.last_update_step, *multipliers, *l2)
        return tf.concat([embeddings, scalars], axis=1)

    def apply_gradients(
        self, linear_gradient: tf.Tensor, embedding_gradient: tf.Tensor, learning_rate: tf.Tensor, step: tf.Tensor
    ) -> "TableRows":
        """Returns the rows after the RMSprop update of step number `step`."""
        steps_since_update = step - self.last_update_step
        last_update_step = tf.fill(tf.shape(self.last_update_step), step)
        return TableRows(
            self.embeddings.apply_gradient(embedding_gradient, learning_rate, steps_since_update),
            self.linear_weights.apply_gradient(linear_gradient, learning_rate, steps_since_update),
            last_update_step,
        )


def apply_adam(
    weights: Sequence[tf.Variable],
    moments: Sequence[Sequence[tf.Variable]],
    gradients: Sequence[tf.Tensor],
    learning_rate: tf.Tensor,
    step: tf.Tensor,
) -> None:
    """Updates `weights` and their first and second `moments` in place. `step` counts from 1, for bias correction."""
    powers = {"beta1_power": ADAM_PARAMETERS["beta1"] ** step, "beta2_power": ADAM_PARAMETERS["beta2"] ** step}
    for weight, (m, v), gradient in zip(weights, moments, gradients, strict=True):
        # One fused kernel for each weight, where Keras's optimizer runs about twelve.
        tf.raw_ops.ResourceApplyAdam(
            var=weight.handle, m=m.handle, v=v.handle, lr=learning_rate, grad=gradient, **powers, **ADAM_PARAMETERS
        )


def stack_columns(*columns: tf.Tensor) -> tf.Tensor:
    """Returns a matrix whose columns are the flattened `columns`."""
    # Transposes, as `from_packed` does, because `split` and `concat` copy narrow columns one element at a time.
    return tf.transpose(tf.stack([tf.reshape(column, [-1]) for column in columns]))
