from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmzoo.core.schema import FeatureSchema
from fmzoo.pipeline.components import example_gen
from fmzoo.tables import holdout, shards
from fmzoo.tables.split_hash import IS_COPY, NEGATED_TIMESTAMP, ROW_HASH, SPLIT_HASH
from pipeline_support import read_split_frame, run_example_gen, select_held_out_rows

SCHEMA = FeatureSchema("y", "binary", "1", "0", {"x": "whole"})
LOG = pd.DataFrame({"x": np.arange(80_000), "y": np.arange(80_000) % 2})


def mark_validation_rows(keys, classes, *, is_time_split, shard_count):
    shards = zip(np.array_split(keys, shard_count), np.array_split(classes, shard_count), strict=True)
    summary = holdout.merge_summaries(holdout.summarize_candidates(*shard, len(shard[0])) for shard in shards)
    return holdout.build_holdout_rule(summary, is_time_split=is_time_split).mark_validation_rows(keys)


@pytest.fixture
def select_validation_frame(tmp_path_factory):
    """The validation rows of some tables. Every row must land in exactly one split."""

    def select_validation_frame(*frames, schema=SCHEMA):
        directory = tmp_path_factory.mktemp("split")
        paths = [directory / f"{index}.parquet" for index in range(len(frames))]
        for path, frame in zip(paths, frames, strict=True):
            frame.to_parquet(path, row_group_size=10_000)
        examples, _ = run_example_gen(directory, schema, paths)
        train, valid = (read_split_frame(examples, split, schema) for split in ("train", "eval"))
        assert sorted([*train.x, *valid.x]) == sorted(pd.concat(frames).x)
        assert (
            list(train)
            == list(valid)
            == ["x", "y", *[NEGATED_TIMESTAMP] * bool(schema.time), SPLIT_HASH, ROW_HASH, IS_COPY]
        )
        return valid

    return select_validation_frame


def test_a_tenth_is_held_out_and_stays_so_when_the_file_changes(select_validation_frame):
    selected = set(select_validation_frame(LOG[:40_000]).x)
    assert 3800 < len(selected) < 4200
    assert set(select_validation_frame(LOG[25_000:40_000], LOG[:25_000].sample(frac=1, random_state=0)).x) == selected
    assert set(select_validation_frame(LOG[5000:40_000]).x) == {x for x in selected if x >= 5000}
    # A longer file gives a smaller share, and none of the rows that were trained on.
    assert {x for x in select_validation_frame(LOG).x if x < 40_000} < selected


@pytest.mark.parametrize("positives, count", [(None, 8000), (0.5, 8000), (0.1, 20_000), (0.001, 40_000)])
def test_a_large_file_holds_out_as_much_as_its_rarer_class_needs(positives, count):
    split_hashes, draws = np.random.default_rng(0).random((2, 400_000))
    labels = (draws < positives)[:, None] if positives else np.empty((len(draws), 0))
    selected = mark_validation_rows(split_hashes, labels, is_time_split=False, shard_count=3)
    assert selected.sum() == pytest.approx(count, rel=0.03)


def test_identical_rows_spread_over_both_splits(select_validation_frame):
    counts = select_validation_frame(LOG.assign(x=LOG.x % 4)).x.value_counts()
    assert len(counts) == 4
    assert counts.between(1150, 1350).all()


def test_a_large_file_gives_fewer_however_it_is_sharded(select_validation_frame, monkeypatch):
    monkeypatch.setattr(holdout, "MAX_ROWS", 500)
    alone = set(select_validation_frame(LOG).x)
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    assert len(alone) == 500
    assert set(select_validation_frame(LOG).x) == alone < set(select_held_out_rows(LOG, SCHEMA).x)


def test_a_large_parquet_file_is_sharded_by_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    LOG.to_parquet(tmp_path / "log.parquet", row_group_size=10_000)
    ranges = [
        part.rows for shard in example_gen.build_input_shards("train", [str(tmp_path)]) for part in shard.file_slices
    ]
    assert len(ranges) > 2
    assert [row for rows in ranges for row in rows] == list(range(len(LOG)))


def test_by_time_the_latest_whole_days_are_held_out(select_validation_frame, monkeypatch):
    monkeypatch.setattr(holdout, "MAX_ROWS", 9000)
    days = LOG.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(LOG.x // 3100, "D")).sample(
        frac=1, random_state=0
    )
    assert set(select_validation_frame(days, schema=replace(SCHEMA, time="day")).x) == set(range(23 * 3100, 80_000))


def test_the_statistics_get_a_bounded_and_even_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MAX_ROWS", 5000)
    LOG.to_csv(tmp_path / "log.csv", index=False)
    _, sample = run_example_gen(tmp_path, SCHEMA, [tmp_path / "log.csv"])
    rows = read_split_frame(sample, "train", SCHEMA)
    assert list(rows) == ["x", "y"]
    assert 25_000 < len(rows) < 36_000
    assert rows.x.quantile([0.25, 0.5, 0.75]).tolist() == pytest.approx([20_000, 40_000, 60_000], abs=3500)


@given(
    positives=st.integers(2, 12), negatives=st.integers(2, 100), is_time_split=st.booleans(), seed=st.integers(0, 99)
)
def test_both_splits_get_both_classes(positives, negatives, is_time_split, seed):
    labels = np.repeat([1, 0], [positives, negatives])
    keys = np.random.default_rng(seed).random(len(labels))
    selected = mark_validation_rows(keys, labels[:, None], is_time_split=is_time_split, shard_count=4)
    assert set(labels[selected]) == set(labels[~selected]) == {0, 1}
