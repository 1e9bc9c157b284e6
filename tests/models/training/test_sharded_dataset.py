import numpy as np

from fmzoo.models.training import dataset
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.rows import Rows


def make_sorted_rows(first_label, row_width):
    labels = np.arange(first_label, first_label + 500, dtype="float32")
    return Rows(np.ones((500, row_width), "int32"), np.ones((500, row_width), "float32"), labels)


def test_shuffle_buffers_are_bounded_and_mixed_and_contain_each_row_once(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "SHARD_ROWS", 10)
    monkeypatch.setattr(dataset, "SHUFFLE_BUFFER_ENTRIES", 600)
    sharded = ShardedDataset.write_to_directory(tmp_path, iter([make_sorted_rows(0, 2), make_sorted_rows(500, 3)]))
    buffers = list(sharded.iterate_shuffle_buffers(np.random.default_rng(0)))
    all_rows = Rows.concatenate(buffers)
    assert sorted(all_rows.labels) == list(range(1000))
    np.testing.assert_array_equal(all_rows.values.sum(axis=1), np.where(all_rows.labels < 500, 2, 3))
    for rows in buffers:
        assert rows.indices.size <= 600
        assert 300 < rows.labels.mean() < 700
