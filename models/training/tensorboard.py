"""Learning curves for TensorBoard."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

# `tf.summary.scalar` needs the tensorboard package, on which newer TensorFlow versions do not depend.
SCALAR_METADATA = tf.compat.v1.SummaryMetadata(plugin_data={"plugin_name": "scalars"})


def write_curves(curves: Mapping[str, Sequence[float]], log_dir: str) -> None:
    """Writes each of `curves`, a loss for each epoch, as the scalar `loss` of a run of that name under `log_dir`."""
    for run_name, losses in curves.items():
        writer = tf.summary.create_file_writer(tf.io.gfile.join(log_dir, run_name))
        with writer.as_default():
            for epoch, loss in enumerate(losses, 1):
                tf.summary.write("loss", tf.constant(loss), epoch, SCALAR_METADATA)
        writer.close()
