"""Faults that users of similar products have met."""

import json
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fmzoo
from fmzoo.cli import main
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.step import SparseStep
from fmzoo.run_context import resolve_run_context
from fmzoo.tables.batching import get_labels
from fmzoo.tables.sources import open_table
from fmzoo.tables.split_hash import SPLIT_HASH, read_batches_with_split_hash
from fmzoo.transform.graph import TransformGraph
from fmzoo.transform.ops import hash_strings
from serving_support import build_predict_request, to_serving_tensors
from support import make_click_frame, run_python

VISIT = {
    "User ID": 10**12,
    "item": "a",
    "code": "7",
    "genres": "drama",
    "prix (€)": 2.0,
    "age": 30,
    "spend": 9.0,
}
FAST_TRAIN_OPTIONS = {"label": "click", "model": "fm", "l2": 0.001, "epochs": 4, "refit": False}


def make_visits(*changes):
    return pd.DataFrame([VISIT | change for change in changes])


@pytest.fixture(scope="module")
def encode(clicks):
    [directory] = (clicks.out / "pipeline" / "Transform" / "transform_graph").iterdir()
    graph = TransformGraph(directory, clicks.config.data)
    return lambda frame: {
        name: tensor.numpy() for name, tensor in graph(to_serving_tensors(frame, graph.schema)).items()
    }


def get_field_and_slice(clicks, name):
    [field] = (field for field in clicks.config.data.fields if field.name == name)
    return field, clicks.config.data.get_field_slice(field)


def test_an_unknown_id_uses_the_oov_row_and_disturbs_no_other(clicks, model, encode):
    field, entries = get_field_and_slice(clicks, "item")
    together = model.predict(make_visits({}, {"item": "zzz"}))
    assert together[1] == pytest.approx(model.predict(make_visits({"item": "yyy"}))[0], abs=1e-6)
    assert together[0] == pytest.approx(model.predict(make_visits({}))[0], abs=1e-6)
    assert encode(make_visits({"item": "zzz"}))["indices"][0, entries] == field.oov_index


def test_a_new_visitor_is_served_as_a_row_with_missing_values_is_scored(model, stub, write):
    visitor = make_visits({"User ID": np.nan, "age": np.nan})
    [served] = (
        stub.Predict(build_predict_request(to_serving_tensors(visitor, model.declaration)))
        .outputs["prediction"]
        .float_val
    )
    assert 0 < served < 1
    assert model.predict(write(visitor.to_csv(index=False))) == pytest.approx([served], abs=1e-6)


@pytest.mark.parametrize("lists", [["", "drama"], ["", ""]])
def test_an_empty_list_uses_the_missing_row_and_trains(clicks, encode, lists):
    field, entries = get_field_and_slice(clicks, "genres")
    encoded = encode(make_visits(*({"genres": genres} for genres in lists)))
    assert (encoded["indices"][0, entries][0], encoded["values"][0, entries].sum()) == (field.missing_index, 1)
    network = keras.saving.load_model(clicks.keras_file)
    step, rows = SparseStep(network, l2=0.01), Rows(encoded["indices"], encoded["values"], np.array([0, 1], "float32"))
    before = network.embedding.table.numpy()
    step.train(rows, np.array([0.01]))
    step.write_weights_to_model(rows)
    changes = np.abs(network.embedding.table.numpy() - before).max(axis=1)
    assert 0 < changes[field.missing_index] < 0.1
    assert changes[field.oov_index] == 0


def test_padding_is_not_data(model):
    pair, ten = {"genres": "drama|comedy"}, {"genres": "|".join("abcdefghij")}
    assert model.predict(make_visits(pair, ten))[0] == pytest.approx(model.predict(make_visits(pair))[0], abs=1e-6)


def test_a_column_from_0_to_a_billion_is_clipped_to_its_training_range(model):
    assert make_click_frame().spend.min() == 0
    assert make_click_frame().spend.max() > 0.99e9
    at_limits, beyond = (
        model.predict(make_visits(*({"spend": x} for x in pair))) for pair in [(0, 1e9), (-1e300, np.inf)]
    )
    np.testing.assert_allclose(beyond, at_limits, atol=1e-6, equal_nan=False)


def test_a_run_that_diverges_says_why_and_leaves_the_served_model_alone(clicks, clicks_file, tmp_path, capfd):
    shutil.copytree(clicks.out / "serving", tmp_path / "serving")
    assert main(["train", str(clicks_file), "--label", "click", "--out", str(tmp_path), "--learning-rate", "1e6"]) == 1
    errors = capfd.readouterr().err
    assert "training diverged" in errors.splitlines()[-1]
    assert "Traceback" not in errors
    assert list(tmp_path.rglob("saved_model.pb"))
    assert not list(tmp_path.glob("pipeline/Trainer/**/*.pb"))
    assert [path.name for path in (tmp_path / "serving").iterdir()] == ["1"]


@pytest.mark.slow
def test_rows_with_many_missing_values_all_count(tmp_path):
    frame = make_click_frame(200)
    columns = ["item", "code", "prix (€)", "age"]
    frame[columns] = frame[columns].mask(np.random.default_rng(0).random((200, 4)) < 0.3)
    run = fmzoo.train(frame, label="click", max_epochs=8, prior_precision=2e4, target_statistics=False, out=tmp_path)
    assert run.fit["train_losses"][-1] < run.fit["train_losses"][0]
    assert run.fit["rows"] + run.metrics["rows"] == 200


def test_labels_of_0_and_1_or_minus_1_and_1_give_the_same_examples(tmp_path):
    frame = make_click_frame(500)
    variants = [frame.assign(click=np.where(frame.click == "yes", 1, negative)) for negative in (0, -1)]
    split_hashes = []
    for rows in variants:
        schema = resolve_run_context(rows, {"label": "click"}, None).config.data
        [batch] = read_batches_with_split_hash([open_table(rows)], schema, hash_strings)
        assert np.array_equal(get_labels(batch, schema), frame.click == "yes")
        split_hashes.append(batch[SPLIT_HASH])
    assert split_hashes[0] == split_hashes[1]
    with pytest.raises(fmzoo.InputError, match=r"column 'click'.* '-1'") as error:
        fmzoo.train(pd.concat(variants), task="binary", out=tmp_path, **FAST_TRAIN_OPTIONS)
    assert "'0'" in str(error.value)
    assert "'1'" in str(error.value)


@pytest.mark.slow
def test_a_rare_text_label_is_evaluated_as_it_is_served(tmp_path):
    """`test_pipeline.py` has the case in which the positive label is the majority."""
    frame = make_click_frame(2000)
    frame["click"] = frame.click.map({"yes": "no", "no": "yes"})
    assert frame.click.mode()[0] == "no"
    run = fmzoo.train(frame[:1500], valid=frame[1500:], positive="yes", out=tmp_path, **FAST_TRAIN_OPTIONS)
    served = roc_auc_score(frame.click[1500:] == "yes", fmzoo.load(tmp_path).predict(frame[1500:]))
    assert served > 0.6
    assert run.metrics["auc"] == pytest.approx(served, abs=1e-4)


def test_a_copied_model_predicts_without_fmzoo_or_its_pipeline(clicks, tmp_path):
    frame = make_visits({}, {"item": "b"}, {"User ID": 10**12 + 1}, {"genres": "comedy"}, {"item": "zzz"})
    expected = fmzoo.load(clicks.out).predict(frame)
    shutil.copytree(clicks.saved_model, tmp_path / "elsewhere")
    script = """
import json, sys, tensorflow as tf
columns = json.load(sys.stdin)
signatures = tf.saved_model.load("elsewhere").signatures
for key in sorted(signatures, key=lambda key: key == "serving_default"):
    specs = signatures[key].structured_input_signature[1]
    inputs = {name: tf.constant(columns.get(name, [""]), spec.dtype) for name, spec in specs.items()}
    inputs = {name: values[:, None] if specs[name].shape.rank == 2 else values for name, values in inputs.items()}
    outputs = signatures[key](**inputs)
assert "fmzoo" not in sys.modules
print(outputs["prediction"].numpy().tolist())
"""
    moved_run = clicks.out.rename(tmp_path / "gone")
    try:
        result = run_python("-c", script, cwd=tmp_path, input=json.dumps(frame.to_dict("list")))
    finally:
        moved_run.rename(clicks.out)
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(json.loads(result.stdout), expected, atol=1e-6)
    assert len(set(expected)) == len(frame)


def test_zero_padded_codes_stay_apart(clicks, encode):
    field, entries = get_field_and_slice(clicks, "code")
    lines = [line.split("\t") for line in (clicks.saved_model / "assets" / "vocabulary").read_text().splitlines()]
    first = clicks.config.data.first_vocabulary_index
    rows = {token: first + line for line, (_, index, _, token) in enumerate(lines) if index == str(field.index)}
    assert rows.keys() == {"007", "07", "7"}
    assert encode(make_visits({"code": "007"}))["indices"][0, entries] == rows["007"]


def test_one_missing_value_changes_no_input_of_the_signatures():
    complete = make_click_frame(500).dropna()[["item", "age", "prix (€)", "click"]]
    with_missing = complete.copy()
    with_missing.iloc[0, :3] = np.nan
    for rows in (complete, with_missing):
        columns = resolve_run_context(rows, {"label": "click"}, None).config.data.columns
        assert [column.serving_dtype for column in columns] == ["float64", "string", "float32"]
