"""Target statistics and the refit, on a log in time order whose newest rows have a new item."""

import json
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import fmzoo
from fmzoo.pipeline.warm_start import read_target_statistics
from fmzoo.serving.server import serve
from fmzoo.summaries import describe_run
from fmzoo.transform.graph import TransformGraph
from serving_support import build_predict_request, open_stub, to_serving_tensors
from support import ROOT, make_noise, run_python

CROSS = "city x device x item"


def make_log(row_count, start, seed):
    """The label depends on a cross of three columns, and the last 5% of the rows show an item that nearly all click."""
    rng = np.random.default_rng(seed)
    city, device, item = rng.integers([12, 6, 8], size=(row_count, 3)).T
    logits = np.random.default_rng(0).choice([-2, 2], (12, 6, 8))[city, device, item]
    is_new_item = (np.arange(row_count) > 0.95 * row_count) & (rng.random(row_count) < 0.5)
    return pd.DataFrame(
        {
            "second": start + np.arange(row_count),
            "city": np.char.add("c", city.astype(str)),
            "device": np.char.add("d", device.astype(str)),
            "item": np.where(is_new_item, "new", np.char.add("i", item.astype(str))),
            "tags": rng.choice(["a", "a|b", "b|c|d", ""], row_count),
            "price": rng.random(row_count).round(6),
            "click": (rng.logistic(size=row_count) < np.where(is_new_item, 4, logits)).astype(int),
        }
    )


LOG, NEXT_LOG = make_log(6000, 0, seed=1), make_log(3000, 6000, seed=2)
OPTIONS = {"label": "click", "time": "second", "ignore": "second", "item": ["item", "price"], "dim": 4, "hidden": [16]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fmzoo.train(LOG, out=tmp_path_factory.mktemp("statistics"), **OPTIONS)


@pytest.fixture(scope="module")
def model(run):
    return fmzoo.load(run.out)


def copy_run(run, directory):
    return shutil.copytree(run.out, directory / "out", ignore=shutil.ignore_patterns("pipeline"))


def test_the_summary_and_explain_name_the_planted_cross(run, model):
    [name] = (name for name in run.fit["statistics"] if set(name.split(" x ")) == set(CROSS.split(" x ")))
    assert name in describe_run(run)
    terms = model.explain(NEXT_LOG[:500])
    np.testing.assert_allclose(terms.drop(columns="score").sum(axis=1), terms.score, atol=1e-4)
    assert terms[f"statistics of {name}"].std() > 0
    assert model.evaluate(NEXT_LOG)["auc"] > 0.83


def test_every_interface_gives_the_same_scores(run, model):
    rows = NEXT_LOG[-40:].assign(city=["unknown", "", " c1 ", *NEXT_LOG.city[-37:]])
    expected, tensors = model.predict(rows), to_serving_tensors(rows, model.declaration)
    assert expected[2] == pytest.approx(model.predict(rows[2:3].assign(city="c1"))[0], abs=1e-6)
    with serve(run.out) as ports, open_stub(ports.grpc) as stub:
        response = stub.Predict(build_predict_request(tensors))
    np.testing.assert_allclose(tf.make_ndarray(response.outputs["prediction"]), expected, atol=1e-5)
    ranked = model.rank(rows.drop(columns=OPTIONS["item"]), rows[OPTIONS["item"]])
    np.testing.assert_allclose(ranked.diagonal(), expected, atol=1e-5)
    [graph_directory] = run.out.glob("pipeline/Transform/transform_graph/*")
    encoded = TransformGraph(graph_directory, model.declaration)(tensors)
    np.testing.assert_allclose(keras.saving.load_model(run.keras_file)(encoded)[:, 0], expected, atol=1e-5)
    request = {"signature": "serving_default", "output": "prediction", "inputs": rows.to_dict("list")}
    result = run_python(ROOT / "tests/integration/serving/cpp_loader.py", model.path, input=json.dumps([request]))
    np.testing.assert_allclose(json.loads(result.stdout)[0][0], expected, atol=1e-5)


def test_the_pushed_model_has_learned_the_newest_rows_and_the_metrics_have_not(run, model):
    assert run.fit["refit"]
    assert run.fit["rows"] + run.metrics["rows"] == len(LOG)
    assert model.predict(NEXT_LOG.query("item == 'new'")).mean() > 0.75
    assert model.evaluate(LOG[-run.metrics["rows"] :])["auc"] > run.metrics["auc"] + 0.03
    assert any(check.rule.startswith("no worse than before the refit") for check in run.verdict.checks)


def test_the_hyperparameters_repeat_the_run_and_the_gate_compares_scores_from_before_the_refit(run, tmp_path):
    options = OPTIONS | run.fit_report.hyperparameters
    repeated = fmzoo.train(LOG, out=copy_run(run, tmp_path), refit=False, **options)
    assert repeated.metrics == pytest.approx(run.metrics, abs=1e-6)
    assert repeated.pushed
    assert f"no worse than version 1 ({run.metrics['auc']:.4f})" in [check.rule for check in repeated.verdict.checks]
    new_rows, unrefitted = NEXT_LOG.query("item == 'new'"), fmzoo.load(repeated.out)
    np.testing.assert_allclose(
        unrefitted.predict(new_rows), unrefitted.predict(new_rows.assign(item="unknown")), atol=1e-6
    )


@pytest.mark.slow
def test_a_warm_start_adds_to_the_counts_unless_its_rows_were_counted(run, tmp_path):
    def count_rows(result):
        layer = read_target_statistics(result.saved_model)
        return layer.totals.numpy()[:, 0].sum() / len(layer.crosses)

    out = copy_run(run, tmp_path)
    warm = fmzoo.train(NEXT_LOG, out=out, warm_start=True, **OPTIONS)
    assert warm.fit["statistics"] == run.fit["statistics"]
    assert (count_rows(run), count_rows(warm)) == (len(LOG), len(LOG) + len(NEXT_LOG))
    assert fmzoo.load(out).evaluate(make_log(3000, 9000, seed=3))["auc"] > 0.85
    # A recomputed column changes the old rows' split hashes, so only their times show that they were counted.
    overlapping = pd.concat([NEXT_LOG.assign(price=NEXT_LOG.price / 2), make_log(3000, 9000, seed=4)])
    result = fmzoo.train(overlapping, out=out, warm_start=True, force=True, refit=False, **OPTIONS)
    assert count_rows(result) == result.fit["rows"]


@pytest.mark.slow
def test_a_wide_table_is_served_and_warm_started_without_its_noise_columns(tmp_path):
    options = OPTIONS | {"item": ["item", "price", "c1"], "prior_precision": 6e4, "epochs": 4, "refit": False}
    rows = LOG.assign(price=LOG.price + LOG.click / 4).join(make_noise(len(LOG), [3] * 36).drop(columns="click"))
    rows["c0"] = np.where(rows.index % 2, rows.c0, rows.click)
    run = fmzoo.train(rows, out=tmp_path, target_statistics=True, **options)
    model, omitted_names = fmzoo.load(tmp_path), run.fit["omitted_fields"]
    assert len(omitted_names) > 25
    assert not {"item", "price", "c0", "tags"} & set(omitted_names)
    assert f"{len(omitted_names)} of 41 fields" in describe_run(run)
    assert run.fit_report.validation_loss == pytest.approx(run.metrics["log_loss"], abs=1e-5)

    expected, terms = model.predict(rows[:50]), model.explain(rows[:50])
    assert np.array_equal(model.predict(rows[:50].assign(**dict.fromkeys(omitted_names, "other"))), expected)
    np.testing.assert_allclose(terms.drop(columns="score").sum(axis=1), terms.score, atol=1e-4)
    ranked = model.rank(rows[:50].drop(columns=options["item"]), rows[:50][options["item"]])
    np.testing.assert_allclose(ranked.diagonal(), expected, atol=1e-5)
    with pytest.raises(fmzoo.InputError, match="training omitted"):
        model.embeddings(omitted_names[0])

    # At later times, these rows are recognized as counted by their split hashes alone.
    options |= {"warm_start": True, "force": True, "learning_rate": 1e-9}
    warm = fmzoo.train(rows.assign(second=rows.second + len(rows)), out=tmp_path, **options)
    assert warm.fit["omitted_fields"] == omitted_names
    assert "counted on these rows alone" in describe_run(warm)
    pd.testing.assert_frame_equal(fmzoo.load(tmp_path).embeddings("c0"), model.embeddings("c0"), atol=1e-5)
