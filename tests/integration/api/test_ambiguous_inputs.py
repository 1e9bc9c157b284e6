"""The cases of tests/tables/test_ambiguous_files.py that need TensorFlow, a configuration file or the API's notes."""

import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

from fmzoo.core.errors import InputError
from fmzoo.run_context import resolve_run_context
from fmzoo.tables.formats import tfrecord
from fmzoo.tables.reader import read_batches
from fmzoo.tables.sources import TableReader

ROW_COUNT = 120


def make_frame(values):
    return pd.DataFrame({"x": (values * ROW_COUNT)[:ROW_COUNT], "g": list("abc") * 40, "y": [0, 1] * 60})


def read_columns(source, **options):
    """Returns each column's typed values, under the configuration that `fmzoo.train` would resolve."""
    config = resolve_run_context(source, {"label": "y", "split": "random", **options}, None).config
    batches = read_batches(TableReader(config.reading).open_concatenated(source), config.data, include_label=False)
    return pa.Table.from_batches(batches).to_pydict()


@pytest.mark.parametrize("settings", ["columns: [x, size, color]", "columns: [x, size, color], key: x"])
def test_side_table_columns_in_a_config_file_replace_its_header(write, settings):
    write("id,size,color\na,1,red\nb,2,blue\n", "side.csv")
    config_path = write(f"reading: {{join: [{{file: side.csv, {settings}}}]}}", "config.yaml")
    main_path = write(make_frame(["a", "b"]).to_csv(index=False))
    assert read_columns(main_path, config=config_path)["size"][:2] == [1, 2]


def test_join_option_with_different_key_names_is_rejected(write):
    side_path = write("id,size\na,1\nb,2\n", "side.csv")
    with pytest.raises(InputError, match=r"side\.csv:x=id.*not supported.*rename"):
        read_columns(make_frame(["a", "b"]), join=f"{side_path}:x=id")


@pytest.mark.parametrize("separator", [" ", ",", ";"])
def test_note_of_a_declared_list_shows_its_separator(separator):
    context = resolve_run_context(make_frame([f"War{separator}Drama", "Noir"]), {"label": "y", "multi": "x"}, None)
    assert repr(separator) in context.notes["x"]


@pytest.fixture(params=["", "ZLIB"])
def tfrecord_path(request, tmp_path, monkeypatch):
    """A TFRecord file whose feature `late` first occurs in the third batch."""
    monkeypatch.setattr(tfrecord, "DECODE_BATCH_SIZE", 50)
    path = tmp_path / "records"
    with tf.io.TFRecordWriter(str(path), request.param) as writer:
        for index in range(ROW_COUNT):
            values = {"x": index % 3, "y": index % 2} | ({"late": index % 5} if index >= 100 else {})
            features = {name: tf.train.Feature(int64_list={"value": [value]}) for name, value in values.items()}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    return path


def test_tfrecord_has_the_features_of_all_its_records(tfrecord_path):
    assert read_columns(tfrecord_path)["late"] == [None] * 100 + [0, 1, 2, 3, 4] * 4


def test_truncated_tfrecord_is_rejected(tfrecord_path):
    tfrecord_path.write_bytes(tfrecord_path.read_bytes()[:-3])
    with pytest.raises(InputError, match=r"records .*truncated"):
        read_columns(tfrecord_path)
