"""Reading TFRecord files that TensorFlow wrote."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

from fmzoo.core.errors import InputError
from fmzoo.core.schema import FeatureSchema
from fmzoo.tables.reader import read_batches
from fmzoo.tables.sources import open_table
from serving_support import build_tf_examples

SCHEMA = FeatureSchema("y", features={"item": "categorical", "price": "numeric", "id": "whole"})


def read_columns(path):
    return pa.Table.from_batches(read_batches(open_table(path), SCHEMA, include_label=False)).to_pydict()


@pytest.fixture(params=["", "GZIP"])
def tfrecord_path(request, tmp_path):
    frame = pd.DataFrame({"item": ["é", "b"], "price": [0.1, np.nan], "id": [2**53 - 1, 5]})
    path = tmp_path / "records"
    with tf.io.TFRecordWriter(str(path), request.param) as writer:
        for example in build_tf_examples(frame, SCHEMA):
            writer.write(example.SerializeToString())
    return path


def test_examples_round_trip(tfrecord_path):
    assert read_columns(tfrecord_path) == {"id": [2**53 - 1, 5], "item": ["é", "b"], "price": [0.1, None]}


def test_truncated_file_is_rejected(tfrecord_path):
    tfrecord_path.write_bytes(tfrecord_path.read_bytes()[:-3])
    with pytest.raises(InputError, match=r"records .*corrupt or truncated"):
        read_columns(tfrecord_path)
