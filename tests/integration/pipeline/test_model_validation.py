"""What the gate lets through, and what a run takes over from the last one."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest

import fmzoo
from fmzoo.analysis.metrics import ScoredExamples, compute_metric_with_influence
from fmzoo.cli import main
from fmzoo.run_context import resolve_run_context
from fmzoo.serving.server import serve
from fmzoo.summaries import describe_run
from serving_support import send_rest_request
from support import HtmlPage, make_noise

FAST_TRAIN_OPTIONS = {"label": "click", "l2": 1e-3, "epochs": 4, "refit": False, "target_statistics": False}


def make_clicks(seed, row_count=4000):
    rng = np.random.default_rng(seed)
    user, device = rng.integers(40, size=row_count), rng.integers(4, size=row_count)
    is_click = rng.logistic(size=row_count) < 2 * np.sin(user) + device - 1.5
    return pd.DataFrame({"user": [f"u{index}" for index in user], "device": device, "click": is_click.astype(int)})


@pytest.mark.slow
def test_noise_whose_rows_are_there_twice_is_not_pushed(write, tmp_path, capfd):
    path = write(pd.concat([make_noise(2500, [1500] * 4)] * 2).sample(frac=1, random_state=0).to_csv(index=False))
    assert main(["train", str(path), "--label", "click", "--out", str(tmp_path / "run")]) == 3
    output, errors = capfd.readouterr()
    assert "Not pushed  better than chance" in output
    assert "so there is none to serve" in errors


def test_duplicates_do_not_shrink_the_standard_error():
    labels, scores = np.random.default_rng(0).random((2, 500))
    rows = ScoredExamples(labels.round(), scores, np.ones(500))
    row_ids = np.arange(1500) % 500
    once, thrice = (
        compute_metric_with_influence("auc", examples)
        for examples in (rows, rows.take(row_ids).merge_duplicates(row_ids))
    )
    assert (thrice[0], np.linalg.norm(thrice[1])) == pytest.approx((once[0], np.linalg.norm(once[1])))


@pytest.mark.slow
def test_a_dated_log_gets_the_metric_of_its_next_days_and_replaces_a_randomly_validated_model(tmp_path):
    def make_days(first_day, day_count):
        """Each ad runs for three days."""
        rng = np.random.default_rng(first_day)
        day = np.repeat(np.arange(first_day, first_day + day_count), 150)
        ad, device = day // 3 * 5 + rng.integers(5, size=len(day)), rng.integers(3, size=len(day))
        logit = 2.5 * np.random.default_rng(0).normal(size=500)[ad] + 1.5 * (device - 1)
        dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")
        is_click = rng.logistic(size=len(day)) < logit
        return pd.DataFrame({"date": dates, "ad": [f"a{i}" for i in ad], "device": device, "click": is_click})

    random = fmzoo.train(make_days(0, 60), model="fm", split="random", out=tmp_path, **FAST_TRAIN_OPTIONS)
    assert resolve_run_context(make_days(30, 60), FAST_TRAIN_OPTIONS, random.saved_model).config.data.time is None
    run = fmzoo.train(make_days(30, 60), split="time", out=tmp_path, **FAST_TRAIN_OPTIONS)
    future = fmzoo.load(run.saved_model).evaluate(make_days(90, 30))["auc"]
    assert run.metrics["auc"] == pytest.approx(future, abs=0.07)
    assert random.metrics["auc"] > future + 0.15
    assert "the latest by 'date'" in describe_run(run)
    assert run.changes == ["split: by time, 'date', where version 1 had random"]
    shuffled = make_days(60, 60).sample(frac=1, random_state=0)
    assert resolve_run_context(shuffled, FAST_TRAIN_OPTIONS, run.saved_model).config.data.time == "date"
    assert (
        resolve_run_context(shuffled, FAST_TRAIN_OPTIONS | {"split": "random"}, run.saved_model).config.data.time
        is None
    )


@pytest.mark.slow
def test_a_leaking_column_blocks_the_push_until_it_is_forced_or_ignored(tmp_path):
    frame = make_clicks(0).assign(dwell=lambda rows: rows.click * (1 + rows.index / 77), status="open")
    options = {"model": "fm", "item": ["device", "dwell"], "out": tmp_path, **FAST_TRAIN_OPTIONS}
    blocked = fmzoo.train(frame, **options)
    assert not blocked.pushed
    assert "'dwell' does not leak the label" in describe_run(blocked)
    assert fmzoo.train(frame, force=True, **options).version == 1
    remembered = fmzoo.train(frame, **options)
    assert remembered.version == 2
    assert remembered.warnings == ["'dwell' leaks the label; force=True has accepted that"]

    ignored = fmzoo.train(frame, ignore="dwell", **options)
    assert ignored.version == 3
    assert 0.7 < ignored.metrics["auc"] < 0.9
    assert not ignored.warnings
    [expected] = fmzoo.load(tmp_path).predict(pd.DataFrame({"user": ["u1"], "device": 2}))
    row = {"user": "u1", "device": 2}
    with serve(tmp_path) as ports:  # Clients that still send the column keep working.
        for instance in (row, row | {"dwell": 0.0}, row | {"dwell": 50.0}):
            [response] = send_rest_request(ports, ":predict", {"instances": [instance]})[1]["predictions"]
            assert response["prediction"] == pytest.approx(expected)
        ranking = {"signature_name": "rank", "instances": [{"user": "u1", "device": [2], "dwell": [9.0]}]}
        assert send_rest_request(ports, ":predict", ranking)[1]["predictions"][0]["prediction"] == pytest.approx(
            [expected]
        )
    for config in (None, tmp_path / "fmzoo.yaml"):
        later = resolve_run_context(
            frame.drop(columns="dwell"), {"config": config, **FAST_TRAIN_OPTIONS}, ignored.saved_model
        ).config.data
        assert later.retired == {"dwell": "numeric"}
        assert later.columns == ignored.config.data.columns
    restored = resolve_run_context(
        frame, {"config": tmp_path / "fmzoo.yaml", "numeric": "dwell", "reset": True}, ignored.saved_model
    )
    assert restored.config.data.retired == {}


def sample_negatives(frame):
    """Keeps a quarter of the negatives, each with the weight 4."""
    selected = frame[(frame.click == 1) | (frame.index % 4 == 0)]
    return selected.assign(weight=np.where(selected.click, 1, 4))


@pytest.fixture(scope="module")
def weighted_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weighted")
    pd.DataFrame({"device": range(4), "screen": list("ssll")}).to_csv(
        side_path := directory / "devices.csv", index=False
    )
    options = {"weight": "weight", "model": "fm", "dim": 4, "join": side_path, "decimal": "comma", **FAST_TRAIN_OPTIONS}
    return fmzoo.train(sample_negatives(make_clicks(0, 8000)), out=directory / "run", **options)


def test_the_weight_the_model_and_the_joins_carry_over_and_no_version_number_is_reused(weighted_run, tmp_path):
    output_directory = shutil.copytree(weighted_run.out, tmp_path / "run", ignore=shutil.ignore_patterns("pipeline"))
    frame = sample_negatives(make_clicks(1, 8000))
    frame.loc[frame.index[::97], "user"] = [f"new{index}" for index in frame.index[::97]]
    run = fmzoo.train(frame, out=output_directory, **FAST_TRAIN_OPTIONS)
    assert run.version == 2
    assert not run.changes
    assert (run.config.model, run.config.reading) == (weighted_run.config.model, weighted_run.config.reading)
    unsampled, model = make_clicks(2), fmzoo.load(output_directory)
    predictions = model.predict(unsampled, config=output_directory / "fmzoo.yaml")
    assert predictions.mean() == pytest.approx(unsampled.click.mean(), abs=0.03)

    for name in ("serving", "versions"):
        shutil.rmtree(output_directory / name / "2")
    assert fmzoo.train(frame, out=output_directory, **FAST_TRAIN_OPTIONS).version == 3
    assert sorted(os.listdir(output_directory / "versions")) == ["1", "3"]


@pytest.mark.parametrize(
    ("options", "added_columns", "expected"),
    [
        ({"weight": ""}, {}, ["weight: none, where version 1 had 'weight'"]),
        ({"model": "ffm"}, {}, ["model: ffm (dim 4), where version 1 had fm (dim 4)"]),
        ({"model": "gbfm"}, {}, ["model: gbfm (dim 8, selector shortlist), where version 1 had fm (dim 4)"]),
        ({"dim": 8}, {}, ["model: fm (dim 8), where version 1 had fm (dim 4)"]),
        ({}, {"screen": "s"}, ["joins: none, where version 1 had 'devices.csv'"]),
        ({"reset": True}, {}, ["weight: none", "model: deepfm", "joins: none"]),
    ],
)
def test_the_summary_names_each_change(weighted_run, options, added_columns, expected):
    frame = sample_negatives(make_clicks(1)).assign(**added_columns)
    changes = resolve_run_context(frame, FAST_TRAIN_OPTIONS | options, weighted_run.saved_model).changes
    assert [change[: len(start)] for change, start in zip(changes, expected, strict=True)] == expected


def test_the_decimal_mark_of_training_holds_for_later_files(weighted_run, write):
    model, template = fmzoo.load(weighted_run.out), "user\tdevice\tscreen\nu1\t{}\ts\n"
    grouped, plain, examples = (model.predict(write(template.format(number))) for number in ("1.000", "1000", "1,0"))
    assert grouped == plain != examples


def test_rows_without_the_last_weight_are_rejected(weighted_run):
    with pytest.raises(fmzoo.InputError, match=r"no column 'weight'.*weight=''"):
        resolve_run_context(make_clicks(1), FAST_TRAIN_OPTIONS, weighted_run.saved_model)


def test_the_report_counts_missing_and_unknown_values_and_duplicates_of_training_rows(tmp_path):
    frame = make_clicks(0, 5000).assign(price=np.random.default_rng(0).random(5000))
    valid = frame[3900:].astype({"device": float})
    valid.loc[4500, "device"], valid.loc[4600:4602, "user"], valid.loc[4700, "user"] = np.nan, "stranger", "guest"
    run = fmzoo.train(frame[:4000], valid=valid, model="linear", out=tmp_path, **FAST_TRAIN_OPTIONS)
    assert run.warnings == ["100 validation rows are duplicates of training rows, and were left out"]
    text = HtmlPage(run.report).text
    assert "'device' is missing in 1 of 1,000 validation rows" in text
    assert "dropped" not in text
    assert "'user' is out of vocabulary in 4 of 1,000 validation rows: 'stranger' (3), 'guest' (1)" in text
