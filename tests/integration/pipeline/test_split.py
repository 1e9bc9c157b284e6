"""Which rows are validated on: no copy of a training row, and the latest rows of a log in time order."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmzoo.core.errors import InputError
from fmzoo.run_context import resolve_run_context
from fmzoo.tables import holdout
from fmzoo.tables.sources import open_table
from fmzoo.tables.split_hash import IS_COPY, SPLIT_HASH, read_batches_with_split_hash
from fmzoo.transform.ops import hash_strings
from pipeline_support import read_split_frame, run_example_gen
from support import make_noise


def infer_schema(frame, **options):
    return resolve_run_context(frame, {"label": "click", **options}, None).config.data


def split_rows(directory, frame, valid=None, **options):
    directory.mkdir(exist_ok=True)
    paths = [directory / f"{name}.csv" for name in ("train", "valid")]
    for path, rows in zip(paths, (frame, frame if valid is None else valid), strict=True):
        rows.to_csv(path, index=False)
    schema = infer_schema(frame, **options)
    examples, _ = run_example_gen(directory, schema, paths[:1], [] if valid is None else paths[1:])
    return [read_split_frame(examples, split, schema) for split in ("train", "eval")]


WIDE, DENSE = make_noise(2500, [1500] * 4), make_noise(3000, [60, 60])
FEW_DISTINCT = make_noise(4000, [40, 4])
COPIED = {
    "twice": pd.concat([WIDE] * 2),
    "overlapping exports": pd.concat([WIDE[:1500], WIDE[1000:]]),
    "oversampled positives": pd.concat([WIDE, WIDE[WIDE.click == 1][:100].sample(3000, replace=True, random_state=0)]),
    "respelled": pd.concat([WIDE.assign(c0=WIDE.index % 900), WIDE.assign(c0=[f"{i % 900}.0 " for i in WIDE.index])]),
}


@pytest.mark.parametrize("name", COPIED)
def test_duplicates_stay_in_one_split(tmp_path, name):
    frame = COPIED[name].sample(frac=1, random_state=0)
    train, valid = split_rows(tmp_path, frame, categorical="c0")
    assert len(train) + len(valid) == len(frame)
    assert 0.05 < len(valid) / len(frame) < 0.16
    assert valid.merge(train, on=["c1", "c2", "c3"]).empty


def make_skewed_noise(row_count):
    """A few combinations are very frequent, and most are rare."""
    ranks = np.random.default_rng(0).zipf(1.3, (2, row_count)) % 3000
    return make_noise(row_count, [1, 1, 3]).assign(c0=ranks[0].astype(str), c1=ranks[1].astype(str))


@pytest.mark.parametrize(
    ("events", "copied_fraction", "copy_count"),
    [
        (make_skewed_noise(10_000), 0.9999, 1),
        (make_skewed_noise(10_000), 0.5, 1),
        (make_noise(3000, [100, 100, 1]), 0.7, 1),
        (WIDE[:300], 1, 19),
    ],
)
def test_a_single_event_and_its_duplicates_stay_in_one_split_among_chance_repeats(
    tmp_path, events, copied_fraction, copy_count
):
    frame = pd.concat([events, *[events[: int(copied_fraction * len(events))]] * copy_count])
    names = ["c0", "c1", "c2"]
    train, valid = split_rows(tmp_path, frame, categorical=names)
    single_events = events.drop_duplicates(names, keep=False)[names]
    assert 0.05 < len(valid) / len(frame) < 0.16
    assert len(valid.merge(single_events)) > 100
    assert valid.merge(single_events).merge(train, on=names).empty


def test_cumulative_snapshots_are_not_validated_on_their_old_rows(tmp_path):
    for day, row_count in enumerate([1500, 2000, 2500], 1):
        (directory := tmp_path / "log" / f"dt=2024-03-0{day}").mkdir(parents=True)
        WIDE[:row_count].to_csv(directory / "rows.csv", index=False)
    schema = infer_schema(tmp_path / "log")
    examples, _ = run_example_gen(tmp_path, schema, [tmp_path / "log"])
    train, valid = (read_split_frame(examples, split, schema) for split in ("train", "eval"))
    assert schema.time == "dt"
    assert len(valid) > 100
    assert valid.merge(train, on=["c0", "c1", "c2"]).empty


def test_a_dense_log_that_is_there_twice_is_split_as_the_log_alone(tmp_path):
    (_, alone), (_, doubled) = (split_rows(tmp_path / str(count), pd.concat([DENSE] * count)) for count in (1, 2))
    assert sorted(doubled[SPLIT_HASH]) == sorted([*alone[SPLIT_HASH]] * 2)


@given(
    cardinalities=st.sampled_from([[4], [40, 4], [60, 60], [800], [300, 2], [2000, 500]]),
    row_count=st.sampled_from([300, 4000]),
    signal=st.sampled_from([0, 1, 3]),
    base_logit=st.sampled_from([0, -4]),
    seed=st.integers(0, 99),
)
def test_independent_events_are_not_taken_for_duplicates(cardinalities, row_count, signal, base_logit, seed):
    frame, rng = make_noise(row_count, cardinalities, seed), np.random.default_rng(seed)
    logits = base_logit + signal * rng.normal(size=cardinalities[0])[pd.factorize(frame.c0)[0]]
    frame["click"] = np.r_[0, 0, 1, 1, (rng.logistic(size=row_count) < logits)[4:]]
    schema = infer_schema(frame, categorical=list(frame)[:-1])
    rows = pa.Table.from_batches(read_batches_with_split_hash([open_table(frame)], schema, hash_strings))
    # Under a rare label, a few repeats all agree by chance, and then cannot be told from copies.
    assert rows[IS_COPY].to_numpy().sum() * frame.click.var() < 3


@pytest.mark.parametrize("frame", [WIDE, COPIED["twice"], DENSE])
@pytest.mark.parametrize("fraction", [1, 0.2])
def test_validation_rows_that_are_all_in_training_are_rejected(tmp_path, frame, fraction):
    with pytest.raises(InputError, match="validation rows are duplicates of training rows"):
        split_rows(tmp_path, frame, frame.sample(frac=fraction, random_state=0))


def test_a_training_file_is_rejected_as_validation_at_once(write, tmp_path):
    path = write(FEW_DISTINCT.to_csv(index=False))
    with pytest.raises(InputError, match=r"table\.csv.*valid="):
        resolve_run_context(tmp_path, {"label": "click", "valid": path}, None)


def test_training_rows_among_the_validation_rows_are_left_out(tmp_path):
    train, valid = split_rows(tmp_path, WIDE[:2000], WIDE[1900:])
    assert (len(train), len(valid)) == (2000, 500)
    assert valid.merge(train, on=["c0", "c1", "c2"]).empty


@pytest.mark.parametrize("frame", [FEW_DISTINCT, DENSE, make_noise(20_000, [1000, 1000])])
def test_repeats_that_chance_explains_stay_in_validation(tmp_path, frame):
    assert len(split_rows(tmp_path, frame[1000:], frame[:1000])[1]) == 1000


@pytest.mark.parametrize("max_rows", [holdout.MAX_ROWS, 101])
def test_duplicates_stay_in_one_split_when_the_split_cuts_through_one_time(tmp_path, monkeypatch, max_rows):
    monkeypatch.setattr(holdout, "MAX_ROWS", max_rows)
    frame = pd.concat([WIDE.assign(day=WIDE.index // 2000)] * 3).assign(day=lambda rows: 1 - rows.day)
    train, valid = split_rows(tmp_path, frame, time="day")
    assert 100 < len(valid) < 800
    assert set(valid.day) == {1}
    assert valid.merge(train, on=["c0", "c1", "c2"]).empty


LOG = make_noise(3000, [40, 4])
SECONDS = pd.Series(1_700_000_000 + np.cumsum(np.random.default_rng(0).integers(1, 2000, len(LOG))))
TIMES = pd.to_datetime(SECONDS, unit="s")
SHUFFLED = TIMES.sample(frac=1, random_state=0).to_numpy()


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"when": TIMES.dt.date}, {}, "when"),
        ({"when": TIMES[::-1].to_numpy()}, {}, "when"),
        ({"when": TIMES + pd.to_timedelta(LOG.index * 7919 % 5, "h")}, {}, "when"),
        ({"when": TIMES.where(LOG.index % 50 > 0)}, {}, "when"),
        ({"when": TIMES.dt.strftime("%d/%m/%Y")}, {}, "when"),
        ({"when": TIMES, "signup": SHUFFLED, "date": TIMES.dt.date}, {}, "when"),
        ({"created_at": SECONDS}, {}, "created_at"),
        ({"timestamp": SECONDS // 86_400 * 86_400}, {}, "timestamp"),
        ({"day": LOG.index // 300}, {}, "day"),
        ({"date": TIMES}, {"ignore": "date"}, "date"),
        ({"when": TIMES}, {"ignore": "when"}, "when"),
        ({"when": SHUFFLED}, {"split": "time"}, "when"),
        ({"log_day": TIMES.dt.strftime("%Y%m%d")}, {}, "log_day"),
        ({"created": SECONDS}, {}, "created"),
        ({"when": TIMES.astype(str).where(LOG.index % 50 > 0, "TBD")}, {"categorical": "when"}, "when"),
        ({"birth_date": TIMES}, {}, None),
        ({"when": SHUFFLED}, {}, None),
        ({"when": TIMES}, {"split": "random"}, None),
        ({"when": np.sort(SHUFFLED.reshape(10, -1)).ravel()}, {}, None),
        ({"dwell_time": LOG.index / 7}, {}, None),
    ],
)
def test_a_log_in_time_order_is_split_by_time(columns, options, expected):
    assert infer_schema(LOG.assign(**columns), **options).time == expected


def test_the_latest_rows_are_held_out_and_rows_without_a_time_are_trained_on(tmp_path):
    train, valid = split_rows(tmp_path, LOG.assign(when=TIMES.where(LOG.index % 50 > 0))[::-1])
    assert len(valid) == 300
    assert train.when.isna().sum() == 60
    assert train.when.dropna().max() < valid.when.min()


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"split": "time"}, "has no time column"),
        ({"a": SHUFFLED, "b": SHUFFLED[::-1]}, {"split": "time"}, "'a', 'b'.*time="),
        ({"a": TIMES}, {"split": "random", "time": "a"}, "split='random'.*time='a'"),
    ],
)
def test_a_split_that_cannot_be_made_is_rejected(columns, options, message):
    with pytest.raises(InputError, match=message):
        infer_schema(LOG.assign(**columns), **options)
