"""Repeated runs into one run directory."""

import json
import os
import re
import shutil
from functools import partial

import keras
import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import roc_auc_score

import fmzoo
from fmzoo.cli import main
from fmzoo.pipeline import local_runner
from fmzoo.run_context import resolve_run_context
from fmzoo.summaries import describe_run
from pipeline_support import select_held_out_rows
from support import HtmlPage

FAST_TRAIN_OPTIONS = {"label": "click", "model": "fm", "dim": 4, "l2": 1e-4, "epochs": 6, "refit": False}
HTML_NAME = "<script>"
TASTE, TRAIT = np.random.default_rng(0).normal(size=(2, 90, 2))


def make_daily_frame(seed, users=range(60), rows=8000):
    rng = np.random.default_rng(seed)
    user, item, price = rng.choice(users, rows), rng.integers(20, size=rows), rng.lognormal(size=rows).round(3)
    score = 2 * (TASTE[user] * TRAIT[item]).sum(axis=1) - np.log(price) / 2
    return pd.DataFrame(
        {
            "user": np.char.add("u", user.astype(str)),
            "item": item,
            "price": price,
            HTML_NAME: rng.choice(["<b>", "tablet"], rows),
            "site": "home",
            "click": np.where(rng.logistic(size=rows) < score, "buy", "pass"),
        }
    )


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    make_daily_frame(0).to_csv(directory / "day.csv", index=False)
    return fmzoo.train(directory / "day.csv", positive="buy", min_auc=0.7, out=directory / "run", **FAST_TRAIN_OPTIONS)


@pytest.fixture
def out(first_run, tmp_path):
    shutil.copytree(first_run.out / "serving", tmp_path / "run" / "serving")
    return tmp_path / "run"


def test_a_first_run_records_which_rules_it_passed(first_run):
    assert first_run.version == 1
    assert [check.rule for check in first_run.verdict.checks] == ["the threshold", "better than chance"]
    assert list((first_run.out / "versions" / "1" / "tensorboard").rglob("events.out.tfevents*"))


def test_a_worse_model_is_not_pushed(out, write, capfd):
    path = write(make_daily_frame(1).to_csv(index=False))
    flags = ["--label", "click", "--model", "linear", "--epochs", "2", "--l2", "0", "--min-auc", "0.99", "--no-refit"]
    assert main(["train", str(path), *flags, "--out", str(out)]) == 3
    output = capfd.readouterr().out
    assert "Not pushed  the threshold: AUC 0.5" in output
    assert "at least 0.9900 required" in output
    assert "no worse than version 1 (0.8" in output
    assert "not pushed" in HtmlPage(out / "report.html").text
    assert os.listdir(out / "serving") == ["1"]
    assert not (out / "fmzoo.yaml").exists()


def test_reruns_reuse_what_is_unchanged_and_delete_only_pipeline_artifacts(first_run):
    path, pipeline_root = first_run.out.parent / "day.csv", first_run.out / "pipeline"
    user_files = [
        pipeline_root / "notes.txt",
        pipeline_root / "Trainer" / "model" / "999" / "mine.txt",
        first_run.out / "serving" / ".mine",
    ]
    for file in user_files:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    copy = shutil.copytree(first_run.out / "serving", first_run.out.parent / "before")
    try:
        again = fmzoo.train(path, out=first_run.out, seed=1, **FAST_TRAIN_OPTIONS)
        assert again.version == 2
        assert [step for step, seconds in again.seconds.items() if seconds is None] == [
            "ExampleGen",
            "StatisticsGen",
            "SchemaGen",
            "ExampleValidator",
            "Transform",
        ]
        # The same size and times, and other values.
        before = path.stat()
        path.write_text(path.read_text().replace("tablet", "laptop", 9))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        changed = fmzoo.train(path, out=first_run.out, **FAST_TRAIN_OPTIONS)
        assert "laptop" in fmzoo.load(changed.saved_model).embeddings(HTML_NAME).value.tolist()
        assert len(list(pipeline_root.glob("Trainer/model/*/model.keras"))) == 2
        assert all(file.exists() for file in user_files)
        assert keras.saving.load_model(first_run.keras_file).embedding.dim == 4
    finally:
        shutil.rmtree(first_run.out / "serving")
        copy.rename(first_run.out / "serving")


def test_rows_that_the_last_model_trained_on_are_not_held_against_a_rerun(first_run, out):
    rows = make_daily_frame(0)
    valid = rows[:3000]
    run = fmzoo.train(
        pd.concat([rows[3000:], make_daily_frame(5, rows=3000)]), valid=valid, out=out, **FAST_TRAIN_OPTIONS
    )
    unseen = select_held_out_rows(valid, run.config.data)
    last = roc_auc_score(unseen.click == "buy", fmzoo.load(out / "serving" / "1").predict(unseen))
    [shown, _] = re.findall(r"no worse than version 1 \((.*)\)", describe_run(run))
    seen = fmzoo.load(out / "serving" / "1").evaluate(valid)["auc"]
    assert run.pushed
    assert float(shown) == pytest.approx(last, abs=0.002)
    assert last < seen - 0.005


def test_a_warm_start_keeps_the_absent_and_learns_the_new(out):
    today = make_daily_frame(2, users=range(30, 90)).drop(columns="site").assign(extra=1)
    today[HTML_NAME] = today[HTML_NAME].where(today.index % 2 == 0)
    today["price"] *= 3
    run = fmzoo.train(today, label="click", warm_start=True, out=out)
    assert run.version == 2
    assert run.config.model.dim == 4
    assert run.config.data.positive == "buy"
    before, after = (fmzoo.load(out / "serving" / version) for version in "12")
    absent, new = (make_daily_frame(3, users).eval("price = 3 * price") for users in (range(30), range(60, 90)))
    assert after.evaluate(absent)["auc"] > before.evaluate(absent)["auc"] - 0.02 > 0.8
    assert after.evaluate(new)["auc"] > 0.85 > 0.7 > before.evaluate(new)["auc"]
    vectors = [
        model.embeddings("user").set_index("value").loc[[f"u{i}" for i in range(30)]] for model in (before, after)
    ]
    pd.testing.assert_frame_equal(*vectors)
    edges = [np.load(model.path / "assets.extra" / "history" / "edges.npy") for model in (before, after)]
    assert edges[0].shape == (2, 33)
    assert np.array_equal(*edges)

    assert sorted(warning.split()[:2] for warning in run.warnings) == [
        [f"'{HTML_NAME}'", "is"],
        ["'extra'", "is"],
        ["'price'", "drifted:"],
        ["'site'", "vanished"],
        ["'user'", "drifted:"],
    ]
    page = HtmlPage(run.report)
    assert not page.tags & {"script", "b"}
    assert HTML_NAME in page.text
    assert "<b>" in page.text
    assert len(page.sources) == 4
    assert all(source.startswith("data:") for source in page.sources)
    assert all(words in page.text for words in ["pushed as version 2", "version 1, on the same", "drifted", "Trainer"])
    assert all(warning in page.text for warning in run.warnings)


def test_after_a_warm_start_the_slices_leave_out_the_rows_that_were_trained_on(out):
    valid = pd.concat([make_daily_frame(0)[:3000], make_daily_frame(7, rows=500)])
    run = fmzoo.train(make_daily_frame(5, rows=1000), valid=valid, label="click", warm_start=True, out=out)
    [findings] = out.glob("pipeline/Evaluator/evaluation/*/findings.json")
    slices = next(iter(json.loads(findings.read_text())["labels"].values()))["slices"][HTML_NAME]
    assert 500 < sum(entry["rows"] for entry in slices) == run.metrics["rows"] < 1000


def test_rows_are_matched_by_token_when_the_frequencies_reverse(out):
    before = fmzoo.load(out).embeddings("user")[:-2].set_index("value").drop(columns="kind")
    today = make_daily_frame(6, rows=500).assign(user=np.repeat([before.index[-1], "new"], [300, 200]))
    fmzoo.train(today, label="click", warm_start=True, learning_rate=1e-12, force=True, out=out)
    after = fmzoo.load(out).embeddings("user")[:-2].set_index("value").drop(columns="kind")
    assert list(after.index[:2]) == [before.index[-1], "new"]
    assert after.loc["new"].abs().max() < 0.01
    np.testing.assert_allclose(after.loc[before.index], before, atol=1e-6)


def test_the_feature_types_and_the_positive_label_stay_whatever_today_suggests(first_run):
    today = make_daily_frame(4, rows=500).assign(
        price=2, site=np.resize(["a", "b"], 500), click=np.resize(["buy"] * 9 + ["pass"], 500)
    )
    fresh = resolve_run_context(today, {"label": "click"}, None).config.data
    assert (fresh.positive, fresh.features["price"]) == ("pass", "ignore")
    assert (
        resolve_run_context(today.rename(columns=str.upper), {"label": "click"}, first_run.saved_model).config.data
        == first_run.config.data
    )


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda rows: rows.rename(columns={"item": "sku"}), {}, "no column 'item', which the last model .*serving/1"),
        (lambda rows: rows.assign(item=[*rows.item[1:], "x7"]), {}, "row 500, column 'item': 'x7' is not a number"),
        (lambda rows: rows.replace("pass", "skip"), {}, "negative label 'pass', not 'skip'.*reset=True"),
        (lambda rows: rows, {"positive": "pass"}, "the positive label 'buy', not 'pass'"),
        (lambda rows: rows, {"label": HTML_NAME}, "the label 'click'"),
        (lambda rows: rows, {"categorical": "item"}, "'item' as whole, not categorical"),
        (lambda rows: rows, {"warm_start": True, "dim": 8}, "is fm with dim 4"),
    ],
)
def test_data_that_no_longer_fits_is_rejected_by_name(out, change, options, message):
    with pytest.raises(fmzoo.InputError, match=message):
        fmzoo.train(change(make_daily_frame(4, rows=500)), out=out, **{"label": "click"} | options)


def test_reset_lets_a_renamed_column_and_a_worse_model_through(out):
    rows = make_daily_frame(4).rename(columns={"item": "sku"})
    run = fmzoo.train(rows, label="click", model="linear", epochs=2, l2=0, reset=True, refit=False, out=out)
    assert run.version == 2
    assert [check.rule for check in run.verdict.checks] == ["better than chance"]


def test_a_compiled_reset_or_force_expires_once_a_version_is_pushed(out, write, monkeypatch):
    path = write(make_daily_frame(1).to_csv(index=False))
    options = {"label": "click", "positive": "buy", "model": "linear", "epochs": 2, "l2": 0, "reset": True}
    options |= {"force": True, "refit": False}
    spec = yaml.safe_load(fmzoo.compile(path, out=out, pipeline_root=out.as_uri(), **options).read_text())
    assert spec["root"]["dag"]["tasks"]["Evaluator"]["inputs"]["parameters"]["replacing"] == {
        "runtimeValue": {"constant": 1}
    }
    monkeypatch.setattr(local_runner, "create_pipeline", partial(local_runner.create_pipeline, replacing=1))
    assert fmzoo.train(path, out=out, **options).version == 2
    shutil.copytree(out / "serving" / "1", out / "serving" / "3")
    again = fmzoo.train(path, out=out, **options)
    assert not again.pushed
    assert "no worse than version 3" in str(again.verdict.checks[0])
