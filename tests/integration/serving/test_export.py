import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import fmzoo
from fmzoo.serving.tensors import make_missing_inputs
from fmzoo.serving.versions import find_version
from serving_support import build_predict_request, to_serving_tensors
from support import ROOT, make_click_frame, run_python


def test_the_signature_takes_raw_columns_by_name(model):
    signature = model.saved_model.signatures["serving_default"]
    types = {name: tf.as_dtype(tensor.dtype).name for name, tensor in signature.inputs.items()}
    strings = dict.fromkeys(["item", "code", "genres"], "string")
    assert types == strings | {
        "User ID": "float64",
        "age": "float64",
        "prix (€)": "float32",
        "spend": "float32",
    }
    assert set(signature.outputs) == {"prediction", "score"}
    for tensor in [*signature.inputs.values(), *signature.outputs.values()]:
        assert tf.TensorShape(tensor.tensor_shape).as_list() == [None]


def test_the_export_is_plain_float32_tensorflow_without_training_state(clicks):
    content = (clicks.saved_model / "saved_model.pb").read_bytes()
    [graph] = saved_model_pb2.SavedModel.FromString(content).meta_graphs
    operations = {node.op for function in graph.graph_def.library.function for node in function.node_def}
    assert "GatherV2" in operations
    assert not any("PyFunc" in name or "Xla" in name for name in operations)
    assert "DT_BFLOAT16" not in str(graph.graph_def)
    shapes = [shape for _, shape in tf.train.list_variables(str(clicks.saved_model / "variables" / "variables"))]
    assert [shape[1] for shape in shapes if len(shape) == 2 and shape[1] in (17, 21)] == [17]


def test_a_request_does_not_load_the_vocabulary_again(model):
    saved, run = model.saved_model, tf.compat.v1.RunMetadata()
    signature = saved.signatures["serving_default"]
    feeds = {signature.inputs[name].name: values for name, values in make_missing_inputs(signature).items()}
    saved._session.run(signature.outputs["score"].name, feeds, tf.compat.v1.RunOptions(trace_level=3), run)
    assert "LookupTableFind" in str(run)
    assert "InitializeTable" not in str(run)


def test_predict_and_grpc_agree_on_missing_values_and_unknown_ids(model, stub, tmp_path):
    frame = make_click_frame(200, seed=1)
    frame.loc[::3, ["User ID", "item", "genres"]] = [42, "zzz", "jazz|drama"]
    frame.loc[::4, ["User ID", "code", "prix (€)", "age"]] = np.nan
    frame.to_csv(tmp_path / "new.csv", index=False)
    served = (
        stub.Predict(build_predict_request(to_serving_tensors(frame, model.declaration)))
        .outputs["prediction"]
        .float_val
    )
    assert np.std(served) > 0.1
    for source in (frame, tmp_path / "new.csv"):
        np.testing.assert_allclose(model.predict(source), served, atol=1e-5)


@pytest.mark.slow
def test_no_name_of_a_column_breaks_the_signature(tmp_path):
    names = [
        "self",
        "user id",
        "User_ID",
        "user-id",
        "0",
        "a/b:c",
        "用户",
        "field_1",
        "x'\"; --",
        "class",
        "m²",
        "b c",
        "b_a",
    ]
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.choice(["a", "b"], 600) for name in names})
    frame["y"] = sum(index * (frame[name] == "a") for index, name in enumerate(names))
    model = fmzoo.load(fmzoo.train(frame, label="y", model="linear", refit=False, out=tmp_path).out)
    assert set(model.saved_model.signatures["serving_default"].inputs) == set(names)
    assert np.abs(model.predict(frame) - frame.y).mean() < 0.5

    signature = tf.saved_model.load(str(model.path)).signatures["serving_default"]
    arguments = signature.structured_input_signature[1]
    assert set(names) - set(arguments) == {"self", "user id", "user-id", "class", "m²"}
    columns = {
        name if name in arguments else f"unnamed_input_{index}": name for index, name in enumerate(sorted(names))
    }
    outputs = signature(**{argument: tf.constant(frame[name].tolist()) for argument, name in columns.items()})
    np.testing.assert_allclose(outputs["prediction"], model.predict(frame), atol=1e-4)


def test_a_model_is_found_by_its_run_its_serving_directory_or_its_version(clicks, tmp_path):
    for name in ("2", "10", ".pushing-1", "old"):
        shutil.copytree(clicks.saved_model, tmp_path / "serving" / name)
    (tmp_path / "serving" / "11").mkdir()  # Still being copied.
    assert find_version(tmp_path) == find_version(tmp_path / "serving") == str(tmp_path / "serving" / "10")
    assert find_version(tmp_path / "serving" / "2") == str(tmp_path / "serving" / "2")


@pytest.mark.parametrize("lost", ["variables/variables.index", "assets/vocabulary", "assets.extra/fmzoo.json"])
def test_a_damaged_model_is_rejected(clicks, tmp_path, lost):
    (shutil.copytree(clicks.saved_model, tmp_path / "1") / lost).unlink()
    with pytest.raises(fmzoo.InputError, match="copy the entire model directory"):
        fmzoo.load(tmp_path)


def corrupt_vocabulary(version, change):
    path = version / "assets" / "vocabulary"
    path.write_bytes(b"".join(change(path.read_bytes().splitlines(keepends=True))))


@pytest.mark.parametrize("change", [lambda lines: lines[: len(lines) // 5], lambda lines: lines[::-1]])
def test_a_changed_vocabulary_is_rejected_by_every_loader(clicks, tmp_path, change):
    corrupt_vocabulary(version := shutil.copytree(clicks.saved_model, tmp_path / "1"), change)
    with pytest.raises(fmzoo.InputError, match="is corrupt"):
        fmzoo.load(tmp_path)
    with pytest.raises(tf.errors.InvalidArgumentError, match="vocabulary is corrupt"):
        tf.saved_model.load(str(version))
    cpp_loader = run_python(
        ROOT / "tests" / "integration" / "serving" / "cpp_loader.py", version, input='{"inputs": {}}'
    )
    assert "AssertionError" in cpp_loader.stderr
    assert "vocabulary is corrupt" in cpp_loader.stderr


def make_inputs(model, row_count, item_shape=None):
    inputs = make_missing_inputs(model.saved_model.signatures["serving_default"])
    return {
        name: np.resize(values, item_shape if item_shape and name == "item" else row_count)
        for name, values in inputs.items()
    }


@pytest.mark.parametrize(
    ("signature", "row_count", "item_shape", "message"),
    [
        ("rank", 3, (2, 2), "same number of rows"),
        ("rank", 1, (2, 2), "same number of rows"),
        ("serving_default", 1, (4,), "same number of rows"),
        ("rank", 400, (400, 400), "at most 100,000 rows"),
        ("serving_default", 100_001, None, "at most 100,000 rows"),
    ],
)
def test_the_graph_itself_checks_the_shapes(model, signature, row_count, item_shape, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        model.saved_model.run(make_inputs(model, row_count, item_shape), signature)


def test_no_tensor_grows_with_the_rows_times_the_longest_list(model):
    saved, inputs, trace = model.saved_model, make_inputs(model, 2000), tf.compat.v1.RunMetadata()
    inputs["genres"][7] = "|".join(["drama"] * 1000)
    signature = saved.signatures["serving_default"]
    feeds = {signature.inputs[name].name: values for name, values in inputs.items()}
    saved._session.run(signature.outputs["score"].name, feeds, tf.compat.v1.RunOptions(trace_level=3), trace)
    outputs = [output for device in trace.step_stats.dev_stats for node in device.node_stats for output in node.output]
    sizes = [np.prod([dim.size for dim in output.tensor_description.shape.dim]) for output in outputs]
    assert 2000 * 128 <= max(sizes) < 2000 * 1000
