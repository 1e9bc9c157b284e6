"""A text label of several classes, with a sequence column that the user has built."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, log_loss
from tensorflow_serving.apis import classification_pb2

import fmzoo
from fmzoo.serving import Client
from fmzoo.serving.server import serve
from fmzoo.transform.vocabulary import parse_vocabulary
from serving_support import build_example, open_stub, send_rest_request, sum_metric
from support import ROOT, HtmlPage, run_python

CLASSES = ["Buy now", "return", "Skip", "Wunschliste (ü)"]


def make_rows(row_count, seed):
    """The class follows the item, or for a fifth of the rows is random. A viewed item of 0 shifts it."""
    rng = np.random.default_rng(seed)
    items, viewed = rng.integers(8, size=row_count), rng.integers(8, size=(row_count, 3))
    classes = np.where(rng.random(row_count) < 0.2, rng.integers(4, size=row_count), items + (viewed == 0).any(axis=1))
    return pd.DataFrame(
        {
            "item": items,
            "viewed": [",".join(map(str, row)) for row in viewed],
            "price": rng.random(row_count),
            "action": np.array(CLASSES)[classes % 4],
        }
    )


TEST = make_rows(500, 1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rows = make_rows(6000, 0)
    rows.loc[::9, "action"] = rows.action[::9].str.upper() + " "
    options = {"label": "action", "item": "item", "sequence": "viewed", "prior_precision": 2000, "max_epochs": 8}
    return fmzoo.train(rows, **options, out=tmp_path_factory.mktemp("multiclass"))


@pytest.fixture(scope="module")
def model(run):
    return fmzoo.load(run.out)


def test_predictions_are_the_class_and_a_distribution(run, model):
    predictions = model.predict(TEST.drop(columns="action"))
    assert run.config.data.task == "multiclass"
    assert list(predictions) == ["prediction", *(f"probability_{name}" for name in CLASSES)]
    probabilities = predictions.iloc[:, 1:].to_numpy()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-6)
    assert predictions.prediction.tolist() == np.take(CLASSES, probabilities.argmax(axis=1)).tolist()
    expected = {
        "log_loss": log_loss(TEST.action.map(CLASSES.index), probabilities),
        "accuracy": accuracy_score(TEST.action, predictions.prediction),
        "rows": len(TEST),
    }
    assert model.evaluate(TEST) == pytest.approx(expected, abs=1e-5)
    assert expected["accuracy"] > 0.78  # The best is .85, and without the sequence .59.
    assert "accuracy" in HtmlPage(run.report).text


def test_classify_predict_and_the_cpp_loader_agree(run, model):
    rows, expected = TEST[:2].astype({"item": str}).drop(columns="action"), model.predict(TEST[:2])
    features = {name: {"bytes_list": {"value": rows[name][0].encode().split(b",")}} for name in ("item", "viewed")}
    example = build_example(features | {"price": {"float_list": {"value": rows.price[:1]}}})
    request = classification_pb2.ClassificationRequest(
        model_spec={"name": "fmzoo", "signature_name": "classify"}, input={"example_list": {"examples": [example]}}
    )
    with serve(run.out) as ports, open_stub(ports.grpc) as stub, Client(f"127.0.0.1:{ports.grpc}") as client:
        [result] = stub.Classify(request).result.classifications
        pd.testing.assert_frame_equal(client.predict(rows), expected, atol=1e-5)
        _, response = send_rest_request(ports, ":predict", {"instances": rows.to_dict("records")})
        total = sum_metric(ports, "fmzoo_prediction_sum", output=expected.columns[-1])
    assert total == pytest.approx(expected.iloc[0, -1] + 2 * expected.iloc[:, -1].sum(), abs=1e-4)
    assert [entry.label for entry in result.classes] == CLASSES
    np.testing.assert_allclose([entry.score for entry in result.classes], expected.iloc[0, 1:].tolist(), atol=1e-5)
    assert [row["prediction"] for row in response["predictions"]] == expected.prediction.tolist()
    request = {"signature": "serving_default", "output": expected.columns[-1], "inputs": rows.to_dict("list")}
    result = run_python(ROOT / "tests/integration/serving/cpp_loader.py", model.path, input=json.dumps([request]))
    np.testing.assert_allclose(json.loads(result.stdout)[0][0], expected.iloc[:, -1], atol=1e-5)


def test_a_pooled_sequence_ignores_the_order(model):
    reversed_rows = TEST.assign(viewed=TEST.viewed.str[::-1])
    pd.testing.assert_frame_equal(model.predict(reversed_rows), model.predict(TEST), atol=1e-5)


def test_a_sequences_items_do_not_count_toward_the_vocabulary(model):
    """An item that is shown once would otherwise have an embedding only if it was clicked."""
    vocabulary = parse_vocabulary((model.path / "assets" / "vocabulary").read_bytes())
    assert sum(vocabulary["count"].to_pylist()) <= 6000


def test_each_class_has_terms_that_sum_to_its_logit(model):
    terms = model.explain(TEST[:20])
    logits = np.column_stack(
        [terms.loc[:, terms.columns.str.endswith(f"_{name}")].iloc[:, 1:].sum(axis=1) for name in CLASSES]
    )
    expected = model.predict(TEST[:20]).iloc[:, 1:]
    np.testing.assert_allclose(np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True), expected, atol=1e-4)


def test_a_new_class_and_a_ranking_are_refused(run, model):
    new_rows = TEST.assign(action=TEST.action.replace("Skip", "share"))
    for call in (model.evaluate, lambda rows: fmzoo.train(rows, label="action", out=run.out)):
        with pytest.raises(fmzoo.InputError, match="'share' is not one of the classes"):
            call(new_rows)
    with pytest.raises(fmzoo.InputError, match="no one score to rank by"):
        model.recommend(TEST[["viewed", "price"]], TEST[["item"]])


@pytest.mark.slow
def test_a_second_run_is_compared_with_the_first(run):
    second = fmzoo.train(make_rows(6000, 0), label="action", prior_precision=2000, max_epochs=8, out=run.out)
    assert [check.metric for check in second.verdict.checks if "version 1" in check.rule][:2] == [
        "log_loss",
        "accuracy",
    ]
    assert second.pushed
