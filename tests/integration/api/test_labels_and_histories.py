"""`din` with a built history and three labels, from the files to a served model, and a warm start of it."""

import csv
import io
import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.metrics import mean_squared_error, roc_auc_score
from tensorflow_serving.apis import classification_pb2, inference_pb2, regression_pb2

import fmzoo
from fmzoo.cli import main
from fmzoo.serving import Client
from fmzoo.serving.server import serve
from fmzoo.transform.graph import TransformGraph
from serving_support import build_example, build_predict_request, open_stub, send_rest_request, sum_metric
from support import ROOT, HtmlPage, run_python

LABELS, LENGTH, USER_COUNT, ITEM_COUNT = ["click", "purchase", "watch time"], 4, 150, 12
OPTIONS = {"label": "click,purchase,watch time", "user": "user_id", "item": "item", "time": "step"}
PREDICTION_KEYS = [f"prediction_{label}" for label in LABELS]


def make_log(step_count=140):
    """A user clicks an item of the parity of their last click, buys only after a click, and watches by the page."""
    rng, last_items, steps = np.random.default_rng(0), np.arange(USER_COUNT), []
    for step in range(step_count):
        items, pages = rng.integers(ITEM_COUNT, size=USER_COUNT), rng.integers(3, size=USER_COUNT)
        clicks = rng.random(USER_COUNT) < np.where(items % 2 == last_items % 2, 0.85, 0.25)
        steps.append(
            pd.DataFrame(
                {
                    "user_id": np.arange(USER_COUNT) + 1000,
                    "item": items,
                    "page": np.char.add("p", pages.astype(str)),
                    "step": step,
                    "click": clicks.astype(int),
                    "purchase": np.where(clicks & (rng.random(USER_COUNT) < 0.05 + 0.8 * (items < 4)), "yes", "no"),
                    "watch time": np.where(clicks, 1000 + 300 * pages + rng.normal(0, 100, USER_COUNT), np.nan),
                }
            )
        )
        last_items = np.where(clicks, items, last_items)
    return pd.concat(steps, ignore_index=True)


def add_histories(rows, log):
    clicks = log[log.click == 1].groupby("user_id")["item"]
    return rows.assign(history=rows.user_id.map(clicks.agg(lambda items: "|".join(map(str, items[-LENGTH:])))))


LOG = make_log()
TRAIN, TEST = LOG[LOG.step < 100], LOG[LOG.step == 100]
INPUTS = TEST.drop(columns=LABELS)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    options = {"model": "din", "history": LENGTH, "target_statistics": True, "prior_precision": 3000, "max_epochs": 6}
    shuffled_halves = np.array_split(TRAIN.sample(frac=1, random_state=0), 2)
    return fmzoo.train(shuffled_halves, **OPTIONS, **options, hidden=[32], out=tmp_path_factory.mktemp("din"))


@pytest.fixture(scope="module")
def model(run):
    return fmzoo.load(run.saved_model)


@pytest.fixture(scope="module")
def ports(run):
    with serve(run.saved_model) as ports:
        yield ports


def to_tensors(rows):
    tensors = {name: tf.constant(rows[name].astype(str).tolist()) for name in {"item", "page", "history"} & {*rows}}
    return tensors | {name: tf.constant(rows[name], tf.float64) for name in ("user_id", "step")}


def test_no_label_is_an_input_and_each_has_its_task(run, model):
    schema = run.config.data
    assert [label_schema.task for label_schema in schema.label_schemas] == ["binary", "binary", "regression"]
    assert schema.label_parents == {"purchase": ("click",)}
    assert set(model.saved_model.signatures["serving_default"].inputs) == {*INPUTS, "history"}


def test_each_label_is_learned_on_the_rows_that_have_it(run, model):
    assert run.metrics["labels"]["click"]["auc"] > 0.75  # The best is .81, and needs the last click.
    assert run.metrics["labels"]["watch time"]["rmse"] < 115
    predictions, metrics = model.predict(INPUTS), model.evaluate(TEST)["labels"]
    assert list(predictions) == PREDICTION_KEYS
    has_time = TEST["watch time"].notna().to_numpy()
    squared_error = mean_squared_error(TEST["watch time"][has_time], predictions["prediction_watch time"][has_time])
    assert (metrics["watch time"]["rmse"], metrics["watch time"]["rows"]) == pytest.approx(
        (squared_error**0.5, has_time.sum())
    )
    assert metrics["purchase"]["auc"] == pytest.approx(roc_auc_score(TEST.purchase, predictions.prediction_purchase))
    assert metrics["click"]["auc"] > 0.7


def test_a_purchase_is_never_more_probable_than_a_click(model):
    predictions = model.predict(LOG)
    assert (predictions.prediction_purchase <= predictions.prediction_click).all()
    assert predictions.prediction_purchase.mean() == pytest.approx((LOG.purchase == "yes").mean(), abs=0.03)


def test_the_stored_history_is_the_users_last_clicks(model):
    stored = model.predict(INPUTS)
    pd.testing.assert_frame_equal(model.predict(add_histories(INPUTS, TRAIN)), stored)
    pd.testing.assert_frame_equal(model.predict(INPUTS.assign(history="")), stored)
    assert not np.allclose(model.predict(INPUTS.assign(history="|")), stored)


def test_a_sent_history_is_ordered_and_masked(model):
    def predict_clicks(history):
        return model.predict(INPUTS.assign(item=2, history=history)).prediction_click.to_numpy()

    assert predict_clicks("1|4").mean() > predict_clicks("4|1").mean() + 0.2
    np.testing.assert_allclose(predict_clicks("unknown| 1.0||4"), predict_clicks("1|4"), atol=1e-6)
    np.testing.assert_array_equal(predict_clicks("7|7|1|2|3|4"), predict_clicks("1|2|3|4"))


@pytest.mark.parametrize("rows", [INPUTS, INPUTS.assign(history="3|8")], ids=["stored", "sent"])
def test_served_and_offline_predictions_agree(model, ports, rows):
    expected = model.predict(rows)
    with open_stub(ports.grpc) as stub, Client(f"127.0.0.1:{ports.grpc}") as client:
        outputs = stub.Predict(build_predict_request(to_tensors(rows))).outputs
        pd.testing.assert_frame_equal(client.predict(rows), expected, rtol=1e-5)
        pd.testing.assert_frame_equal(client.predict_by_key(rows), expected, rtol=1e-5)
    body = {
        "inputs": {
            name: [value.decode() if isinstance(value, bytes) else value for value in tensor.numpy().tolist()]
            for name, tensor in to_tensors(rows).items()
        }
    }
    _, response = send_rest_request(ports, ":predict", body)
    for key in PREDICTION_KEYS:
        np.testing.assert_allclose(outputs[key].float_val, expected[key], rtol=1e-5)
        np.testing.assert_allclose(response["outputs"][key], expected[key], rtol=1e-5)


def test_classify_and_regress_take_the_first_label_of_their_kind(model, ports):
    row = INPUTS[:1].assign(history="3|8")
    features = {name: {"int64_list": {"value": row[name]}} for name in ("user_id", "step")}
    features |= {
        name: {"bytes_list": {"value": str(row[name].item()).encode().split(b"|")}}
        for name in ("item", "page", "history")
    }
    examples, [expected] = (
        {"example_list": {"examples": [build_example(features)]}},
        model.predict(row).to_numpy(),
    )
    with open_stub(ports.grpc) as stub:
        classes = stub.Classify(
            classification_pb2.ClassificationRequest(
                model_spec={"name": "fmzoo", "signature_name": "classify"}, input=examples
            )
        )
        numbers = stub.Regress(
            regression_pb2.RegressionRequest(model_spec={"name": "fmzoo", "signature_name": "regress"}, input=examples)
        )
        tasks = [
            {"model_spec": {"name": "fmzoo", "signature_name": name}, "method_name": f"tensorflow/serving/{name}"}
            for name in ("regress", "classify")
        ]
        results = stub.MultiInference(inference_pb2.MultiInferenceRequest(tasks=tasks, input=examples)).results
    assert (results[0].regression_result, results[1].classification_result) == (numbers.result, classes.result)
    for signature, index in [("classify", 0), ("regress", 2)]:
        total = sum_metric(ports, "fmzoo_prediction_sum", signature=signature, output=PREDICTION_KEYS[index])
        assert total == pytest.approx(2 * expected[index], rel=1e-4)
    assert classes.result.classifications[0].classes[1].score == pytest.approx(expected[0], abs=1e-5)
    assert numbers.result.regressions[0].value == pytest.approx(expected[2], rel=1e-5)


def test_the_keras_model_and_the_cpp_loader_agree_with_the_export(run, model):
    rows, expected = add_histories(INPUTS, TRAIN), model.predict(INPUTS)
    [graph_directory] = (run.out / "pipeline").rglob("transform_fn")
    encoded = TransformGraph(graph_directory.parent, run.config.data)(to_tensors(rows))
    np.testing.assert_allclose(keras.saving.load_model(run.keras_file)(encoded), expected, rtol=1e-5, atol=1e-6)
    inputs = INPUTS.astype({"item": str}).to_dict("list")
    requests = [
        {"signature": "serving_default", "output": "prediction_purchase", "inputs": inputs | {"history": histories}}
        for histories in ([""] * len(rows), rows.history.tolist())
    ]
    result = run_python(ROOT / "tests/integration/serving/cpp_loader.py", model.path, input=json.dumps(requests))
    np.testing.assert_allclose(json.loads(result.stdout)[0], [expected.prediction_purchase] * 2, atol=1e-5)


@pytest.mark.parametrize("label", [None, "purchase", "Watch Time"])
def test_recommend_ranks_by_the_chosen_label(model, ports, label):
    users = pd.DataFrame({"user_id": [7], "page": "p1", "step": 100, "history": "3|8"})
    candidates = users.merge(pd.DataFrame({"item": np.setdiff1d(range(ITEM_COUNT), [3, 8])}), how="cross")
    predictions = model.predict(candidates)[f"prediction_{(label or 'click').lower()}"]
    with Client(f"127.0.0.1:{ports.grpc}") as client:
        served = client.recommend(users, top=3, label=label)
    for lists in (served, model.recommend(users, np.arange(ITEM_COUNT), top=3, label=label)):
        assert lists["item"].astype(int).tolist() == candidates["item"][predictions.nlargest(3).index].tolist()
        np.testing.assert_allclose(lists.prediction, predictions.nlargest(3), rtol=1e-5)
    np.testing.assert_allclose(model.rank(users, candidates["item"], label=label)[0], predictions, rtol=1e-5)


def test_an_unknown_label_is_rejected(model, ports):
    with pytest.raises(fmzoo.InputError, match="no label 'like'; it has 'click', 'purchase'"):
        model.recommend([1000], label="like")
    body = {"signature_name": "recommend", "inputs": {"user_id": [1000], "rank_by": ["like"]}}
    status, response = send_rest_request(ports, ":predict", body)
    assert (status, "rank_by must be one of" in response["error"]) == (400, True)


def test_each_labels_terms_sum_to_its_logit(model):
    terms, predictions = model.explain(INPUTS), model.predict(INPUTS)
    for label in LABELS:
        label_terms = terms.filter(regex=f"_{label}$")
        np.testing.assert_allclose(label_terms.iloc[:, 1:].sum(axis=1), terms[f"score_{label}"], rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(tf.sigmoid(terms.score_purchase), predictions.prediction_purchase, atol=1e-6)
    assert (terms["parent labels_purchase"] < 0).all()
    assert not terms["parent labels_click"].any()


def test_importance_measures_the_chosen_label(model):
    assert model.importance(TEST, label="watch time").column[0] == "page"
    assert set(model.importance(TEST).column[:2]) == {"history", "item"}


def test_the_gate_the_report_and_the_commands_cover_each_label(run, tmp_path, capfd):
    page = HtmlPage(run.report)
    for label in LABELS:
        assert any(check.rule == f"for {label!r}, better than chance" for check in run.verdict.checks)
        assert page.text.count(label) >= 4
    TEST.to_csv(tmp_path / "test.csv", index=False)
    assert main(["predict", str(run.saved_model), str(tmp_path / "test.csv")]) == 0
    assert next(csv.reader(io.StringIO(capfd.readouterr().out))) == PREDICTION_KEYS
    assert main(["evaluate", str(run.saved_model), str(tmp_path / "test.csv")]) == 0
    assert [line.partition(":")[0] for line in capfd.readouterr().out.splitlines()] == LABELS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "click"}, "has the labels 'click', 'purchase', 'watch time', not 'click'"),
        ({"history": 0, "model": "deepfm"}, "has a history of 4 items"),
        ({"history": 5, "warm_start": True}, "sequences of another length"),
        ({"model": "fm"}, "fm has one output.*deepfm or mmoe"),
    ],
)
def test_a_retraining_that_would_break_clients_is_refused(run, options, message):
    with pytest.raises(fmzoo.InputError, match=message):
        fmzoo.train(TRAIN, **OPTIONS | options, out=run.out)


@pytest.mark.slow
def test_a_warm_start_extends_the_histories_and_gates_each_label(run):
    # The new file repeats some old events, and lacks most users.
    new_rows = LOG[(LOG.step >= 98) & (LOG.user_id < 1120) | (LOG.step == 100) & (LOG.user_id < 1140)]
    second = fmzoo.train(new_rows, config=run.out / "fmzoo.yaml", warm_start=True, out=run.out)
    assert second.version == 2
    for label in LABELS[:2]:
        assert any(check.rule.startswith(f"for {label!r}, no worse than version 1") for check in second.verdict.checks)
    model, events = fmzoo.load(run.out), LOG.loc[TRAIN.index.union(new_rows.index)]
    pd.testing.assert_frame_equal(model.predict(INPUTS), model.predict(add_histories(INPUTS, events)))


@pytest.mark.slow
def test_a_history_gives_chance_on_random_labels(tmp_path):
    """Rows come in bursts of one time, item and label, so a history with a tied row would reveal the label."""
    rng, burst_count = np.random.default_rng(0), 4000
    bursts = pd.DataFrame(
        {
            "user_id": rng.integers(200, size=burst_count),
            "item": rng.integers(30, size=burst_count),
            "step": np.arange(burst_count),
            **{label: rng.integers(2, size=burst_count) for label in LABELS[:2]},
        }
    )
    rows = bursts.merge(pd.DataFrame({"page": ["a", "b", "c"]}), how="cross").sample(frac=1, random_state=0)
    options = OPTIONS | {"label": LABELS[:2], "model": "mmoe", "history": 1, "prior_precision": 2000, "epochs": 4}
    run = fmzoo.train(rows, **options, target_statistics=False, refit=False, force=True, out=tmp_path)
    for metrics in run.metrics["labels"].values():
        assert metrics["auc"] == pytest.approx(0.5, abs=0.08)
    request = {
        "signature": "serving_default",
        "output": "prediction_click",
        "inputs": rows[:3].astype({"item": str}).assign(history="").to_dict("list"),
    }
    result = run_python(ROOT / "tests/integration/serving/cpp_loader.py", run.saved_model, input=json.dumps([request]))
    np.testing.assert_allclose(
        json.loads(result.stdout)[0][0], fmzoo.load(tmp_path).predict(rows[:3]).prediction_click, atol=1e-5
    )
