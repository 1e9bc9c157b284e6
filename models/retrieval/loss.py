"""The sampled softmax loss, whose negatives are the other items of the batch."""

import tensorflow as tf

from fmzoo.models import TwoTower

# Each group of this many examples shares its items as negatives. With many small groups, every item of a batch is a
# negative in the step that it is a positive in, at a cost linear in the batch size.
GROUP_SIZE = 256


def compute_sampled_softmax_loss(
    model: TwoTower, linear_weights: tf.Tensor, embeddings: tf.Tensor, log_counts: tf.Tensor, loss_weights: tf.Tensor
) -> tf.Tensor:
    """Returns the weighted cross-entropy of each example's item among the items of its group.

    An item is a negative as often as it is a positive, so its logit is corrected by its log frequency (Yi et al.,
    2019). The logits then estimate log P(item | user), up to a constant for each user.

    Args:
        model: Gives the towers' fields and the temperature.
        linear_weights: `(batch, fields)`, in which each segment of a sequence is a field.
        embeddings: `(batch, fields, dim)`.
        log_counts: The logarithm of the number of training rows that have each example's item.
        loss_weights: `(batch,)`. An example of weight 0 is padding, and is not a negative either.
    """
    if model.pooling:
        linear_weights, embeddings = model.pooling(linear_weights, embeddings, training=True)
    log_counts = tf.reshape(log_counts, [-1])
    # The gradient of `unstack` is one copy, where that of `gather` is a scatter.
    field_weights, field_vectors = tf.unstack(linear_weights, axis=1), tf.unstack(embeddings, axis=1)
    queries, items = (
        model.pool_tower(tf.stack([field_vectors[index] for index in tower], axis=1)) for tower in model.towers
    )
    queries *= model.score.scale
    offsets = tf.add_n([field_weights[index] for index in model.towers[1]]) * model.score.scale - log_counts

    batch_size = tf.shape(loss_weights)[0]
    group_count = -(-batch_size // GROUP_SIZE)

    def split_into_groups(matrix: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.pad(matrix, [(0, -batch_size % group_count), (0, 0)]), (group_count, -1, matrix.shape[1]))

    queries, items, offsets, weights = map(split_into_groups, (queries, items, offsets[:, None], loss_weights[:, None]))
    is_example = tf.sign(weights)
    offsets -= tf.stop_gradient(tf.reduce_max(offsets, axis=1, keepdims=True))
    normalizers = _sum_exponentials(queries, items, is_example * tf.exp(offsets))
    positive_logits = tf.reduce_sum(queries * items, axis=2, keepdims=True) + offsets
    return tf.reduce_sum(weights * (tf.math.log(normalizers + (1 - is_example)) - positive_logits))


@tf.custom_gradient
def _sum_exponentials(queries: tf.Tensor, items: tf.Tensor, factors: tf.Tensor) -> tuple[tf.Tensor, object]:
    """Returns `exp(queries @ items.T) @ factors` for each group, and its gradient function.

    The exponential is the only element-wise pass over the square matrix. Automatic differentiation would add three.
    """
    exponentials = tf.exp(tf.matmul(queries, items, transpose_b=True))
    sums = exponentials @ tf.concat([items * factors, factors], axis=2)

    def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        item_sums = tf.matmul(exponentials, tf.concat([queries * upstream, upstream], axis=2), transpose_a=True)
        return sums[..., :-1] * upstream, item_sums[..., :-1] * factors, item_sums[..., -1:]

    return sums[..., -1:], compute_gradients
