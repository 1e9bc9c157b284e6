from itertools import pairwise

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow_model_analysis as tfma
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score
from tfx.orchestration import metadata

import fmzoo
from fmzoo.pipeline.examples import nest_columns, unnest_columns
from pipeline_support import select_held_out_rows
from serving_support import build_predict_request, to_serving_tensors
from support import make_click_frame

STEPS = [
    "ExampleGen",
    "StatisticsGen",
    "SchemaGen",
    "ExampleValidator",
    "Transform",
    "Trainer",
    "Evaluator",
    "Pusher",
    "Reporter",
]


def test_ml_metadata_leads_from_the_pushed_model_back_to_the_examples(clicks):
    database = metadata.sqlite_metadata_connection_config(str(clicks.out / "pipeline" / "metadata.sqlite"))
    with metadata.Metadata(database) as lineage:
        store = lineage.store
        type_names = {kind.id: kind.name.split(".")[-1] for kind in store.get_execution_types()}
        steps = {execution.id: type_names[execution.type_id] for execution in store.get_executions()}
        events = store.get_events_by_execution_ids(steps)
    producers = {event.artifact_id: steps[event.execution_id] for event in events if event.type == event.OUTPUT}
    edges = {(producers[event.artifact_id], steps[event.execution_id]) for event in events if event.type == event.INPUT}
    assert sorted(steps.values()) == sorted(STEPS)
    path = ["ExampleGen", "StatisticsGen", "SchemaGen", "Transform", "Trainer", "Evaluator", "Pusher"]
    assert set(pairwise(path)) <= edges


def test_the_evaluator_agrees_with_predict_and_the_server(clicks, model, stub):
    rows = select_held_out_rows(make_click_frame(), model.declaration)
    served = (
        stub.Predict(build_predict_request(to_serving_tensors(rows, model.declaration))).outputs["prediction"].float_val
    )
    for predictions in (np.array(served), model.predict(rows).astype(float)):
        expected_labels = rows.click == "yes"
        expected = {
            "auc": roc_auc_score(expected_labels, predictions),
            "log_loss": log_loss(expected_labels, predictions),
        }
        assert clicks.metrics == pytest.approx(expected | {"rows": len(rows)}, abs=1e-5)
    assert clicks.metrics["auc"] > 0.85
    assert clicks.fit["rows"] + len(rows) == len(make_click_frame())
    assert clicks.fit["losses"][clicks.fit["kept_epoch"] - 1] == pytest.approx(expected["log_loss"], abs=1e-5)


def test_tfma_reads_the_metrics(clicks):
    [directory] = (clicks.out / "pipeline" / "Evaluator" / "evaluation").iterdir()
    [overall] = tfma.load_metrics(str(directory))
    assert {pair.key.name: pair.value.double_value.value for pair in overall.metric_keys_and_values} == clicks.metrics


def test_a_row_id_and_a_constant_are_left_out(clicks):
    assert clicks.config.data.features["row"] == clicks.config.data.features["site"] == "ignore"


@pytest.mark.slow
def test_reserved_rows_that_no_value_uses_still_learn_the_average(tmp_path):
    rng = np.random.default_rng(0)
    shop = rng.integers(2, size=20_000)
    frame = pd.DataFrame({"shop": np.array(["a", "b"])[shop], "y": rng.random(len(shop)) < 0.001 + 0.6 * shop})
    run = fmzoo.train(frame, label="y", model="linear", l2=0, epochs=20, refit=False, out=tmp_path)
    [field] = run.config.data.fields
    weights = keras.saving.load_model(run.keras_file).embedding.table.numpy()[:, 0]
    assert np.abs(weights[[field.missing_index, field.oov_index]]).min() > 0.01
    assert fmzoo.load(tmp_path).predict(pd.DataFrame({"shop": ["", "c"]})) == pytest.approx([0.3, 0.3], abs=0.07)


def test_a_regression_learns_labels_of_any_scale(regression, prices):
    errors = fmzoo.load(regression.out).predict(prices[3000:]) - prices.price[3000:]
    assert regression.metrics["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert regression.metrics["rmse"] < 0.2 * prices.price.std()
    assert (regression.fit["rows"], regression.metrics["rows"]) == (3000, 1000)


def test_the_saved_configuration_and_seed_give_the_same_model_from_other_files(regression, prices, tmp_path):
    files = [tmp_path / name for name in ("train.csv.gz", "valid.csv")]
    for path, rows in zip(files, (prices[:3000], prices[3000:]), strict=True):
        rows[["price", "kind", "town"]].to_csv(path, index=False)
    again = fmzoo.train(files[0], valid=files[1], config=regression.out / "fmzoo.yaml", out=tmp_path)
    assert again.config == regression.config
    assert np.array_equal(fmzoo.load(again.out).predict(prices), fmzoo.load(regression.out).predict(prices))


@pytest.mark.slow
def test_a_hundred_rows_in_two_files_train_and_a_rerun_pushes_the_next_version(tmp_path):
    frame = pd.DataFrame({"x": np.resize(["a", "b", "c", "d"], 100), "y": np.resize([1, 0, 0, 0], 100)})
    runs = [fmzoo.train([frame[:60], frame[60:]], label="y", model=name, out=tmp_path) for name in ("deepfm", "fm")]
    assert [run.version for run in runs] == [1, 2]
    assert all(run.metrics["auc"] == 1 and run.fit["rows"] + run.metrics["rows"] == 100 for run in runs)


@given(st.lists(st.tuples(st.none() | st.text(max_size=3), st.none() | st.floats(allow_nan=False)), min_size=1))
def test_values_survive_the_examples_form(rows):
    texts, numbers = zip(*rows, strict=True)
    batch = pa.record_batch([pa.array(texts, pa.string()), pa.array(numbers, pa.float64())], ["text", "number"])
    assert nest_columns(batch).to_pydict()["text"] == [None if text is None else [text] for text in texts]
    assert unnest_columns(nest_columns(batch)).equals(batch)


def test_a_model_without_item_columns_cannot_recommend(regression, prices):
    with pytest.raises(fmzoo.InputError, match="item="):
        fmzoo.load(regression.out).recommend(prices[["town"]], prices[["kind"]])
