"""The contract that every registered model and a custom model must satisfy."""

import inspect
from itertools import combinations, product

import keras
import numpy as np
import pytest
import tensorflow as tf

from fmzoo.core.config import ModelConfig
from fmzoo.core.registry import LABELLED_MODELS, MODEL_SPECS
from fmzoo.models import FieldModel, build_model
from fmzoo.models.contributions import build_contribution_model
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.step import SparseStep
from small_models import ITEM, SEGMENT_IDS, USER, build_randomized_model, build_untrained_model, make_inputs
from support import run_python

CUSTOM_MODEL = "custom_terms:terms"
CUSTOM_SOURCE = """
from fmzoo.models import MLP, FMLayer

def terms(weights, vectors):
    return [weights, FMLayer()(vectors), FMLayer()(vectors[:, 1:]), MLP([8])(vectors)]

def compute_3d_terms(weights, vectors):
    return [vectors]
"""
MODEL_NAMES = [*LABELLED_MODELS, CUSTOM_MODEL]
GRADIENT_MODEL_NAMES = [name for name in MODEL_NAMES if not ModelConfig(name).spec.learns_architecture]
ALL_PAIRS, USER_ITEM_PAIRS = (
    list(combinations(range(4), 2)),
    sorted(tuple(sorted(pair)) for pair in product(USER, ITEM)),
)
PAIRS_BY_MODEL = dict.fromkeys(["fm", "deepfm", "fwfm", "ffm", CUSTOM_MODEL], ALL_PAIRS) | {
    "mf": USER_ITEM_PAIRS,
    "ncf": USER_ITEM_PAIRS,
    "gbfm": [(0, 3)],
}


@pytest.fixture(scope="module", autouse=True)
def module_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("custom")
    (directory / "custom_terms.py").write_text(CUSTOM_SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        yield directory


def make_xor_dataset(name):
    """Returns inputs and labels: the XOR of the first two ids' parities, or for the linear model the first parity."""
    inputs = make_inputs(256)
    first, second = inputs["indices"][:, :2].T % 2
    return inputs, (first if name == "linear" else first ^ second).astype("float32")


@pytest.mark.parametrize("name", GRADIENT_MODEL_NAMES)
def test_keras_fit_learns_a_binary_label(name):
    model, (inputs, labels) = build_untrained_model(name, "binary"), make_xor_dataset(name)
    model.compile(keras.optimizers.RMSprop(0.01), "binary_crossentropy")
    model.fit(keras.tree.map_structure(lambda x: np.tile(x, (20, 1)), inputs), np.tile(labels, 20), verbose=0)
    assert np.mean((model(inputs)[:, 0] > 0.5) == labels.astype(bool)) > 0.95


@pytest.mark.parametrize("name", GRADIENT_MODEL_NAMES)
def test_sparse_step_learns_a_regression_and_updates_every_weight(name):
    model, (inputs, labels) = build_untrained_model(name, "regression"), make_xor_dataset(name)
    initial_weights, rows = [weight.numpy() for weight in model.trainable_weights], Rows(*inputs.values(), labels)
    step = SparseStep(model, 1e-4, bfloat16=True)
    for learning_rate in np.linspace(0.03, 0.001, 50):
        step.train(rows, np.full(8, learning_rate))
    step.write_weights_to_model(rows)
    assert np.abs(model(inputs)[:, 0] - labels).mean() < 0.2
    pairs = zip(model.trainable_weights, initial_weights, strict=True)
    assert [weight.path for weight, initial in pairs if np.array_equal(weight.numpy(), initial)] == []


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_score_depends_on_neither_padding_nor_other_rows(name):
    model, inputs = build_randomized_model(name), make_inputs()
    padded = {key: np.pad(array[:1], [(0, 0), (0, 3)]) for key, array in inputs.items()}
    np.testing.assert_allclose(model(padded), model(inputs)[:1], atol=1e-5)
    assert model({key: array[:0] for key, array in inputs.items()}).shape == (0, 1)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_contributions_add_up_in_a_graph_of_unknown_shapes(name):
    model, inputs = build_randomized_model(name), make_inputs()
    (terms, explainer), embedder = build_contribution_model(model), model.build_embedder()
    specs = {key: tf.TensorSpec((None, None), array.dtype) for key, array in inputs.items()}
    explain = tf.function(lambda inputs: explainer(embedder(inputs))[..., 0], input_signature=[specs], autograph=False)
    values = explain(inputs).numpy()
    np.testing.assert_allclose(values.sum(axis=1), model(inputs)[:, 0], atol=1e-5, rtol=1e-5)
    assert [term for term in terms if term != "network"] == [
        "bias",
        (0,),
        (1,),
        (2,),
        (3,),
        *PAIRS_BY_MODEL.get(name, []),
    ]

    is_changed = (
        explain(inputs | {"values": inputs["values"] * np.where(SEGMENT_IDS == 3, 2, 1).astype("float32")}) != values
    )
    assert is_changed.numpy().any(axis=0).tolist() == [term == "network" or 3 in set(term) for term in terms]


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_two_tower_logit_is_the_terms_of_each_tower_plus_a_dot_product(name):
    model, inputs = build_randomized_model(name), make_inputs()
    assert model.is_two_tower_decomposable == (name in ("linear", "fm", "mf"))
    if model.is_two_tower_decomposable:
        weights, vectors = (output.numpy() for output in model.build_embedder()(inputs))
        terms = [term for group in (USER, ITEM) for term in model.terms(weights[:, group], vectors[:, group])]
        tower_product = np.sum(vectors[:, USER].sum(axis=1) * vectors[:, ITEM].sum(axis=1), axis=1, keepdims=True)
        np.testing.assert_allclose(model.score([*terms, tower_product]), model(inputs), atol=1e-5)


def test_mf_is_not_decomposable_with_a_field_outside_user_and_item():
    assert not build_untrained_model("mf", user=[0]).is_two_tower_decomposable


def test_keras_files_load_in_a_new_process_without_custom_objects_or_tfx(module_directory):
    np.savez(module_directory / "inputs.npz", **make_inputs())
    for index, name in enumerate(MODEL_NAMES):
        build_randomized_model(name).save(module_directory / f"{index}.keras")
    script = f"""
import sys, fmzoo.models, keras, numpy as np

def save_predictions(index):
    np.save(str(index), keras.saving.load_model(f"{{index}}.keras")(dict(np.load("inputs.npz"))))

for index in range({len(LABELLED_MODELS)}):
    save_predictions(index)
try:
    save_predictions({len(LABELLED_MODELS)})
except ValueError as error:
    print(error)
import custom_terms
save_predictions({len(LABELLED_MODELS)})
assert not {{"tfx", "apache_beam", "tensorflow_transform", "duckdb"}} & set(sys.modules)
"""
    result = run_python("-c", script, cwd=module_directory)
    assert result.returncode == 0, result.stderr
    assert "import custom_terms" in result.stdout
    for index, name in enumerate(MODEL_NAMES):
        np.testing.assert_allclose(
            np.load(module_directory / f"{index}.npy"), build_randomized_model(name)(make_inputs()), atol=1e-6
        )


@pytest.mark.parametrize("name", [name for name in GRADIENT_MODEL_NAMES if name in LABELLED_MODELS])
def test_class_defaults_match_its_spec(name):
    spec = MODEL_SPECS[name]
    model_class = spec.import_class()
    signatures = map(inspect.signature, (FieldModel.__init__, model_class.__init__, model_class.terms))
    parameters = {key: value for signature in signatures for key, value in signature.parameters.items()}
    assert {key: parameters[key].default for key in spec.settings} == spec.settings
    assert model_class.accepts_user_item_fields or not spec.requires_user_item_fields


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: build_untrained_model("mf", user=[]), "mf .*user=.*item="),
        (lambda: build_untrained_model("ncf", user=[]), "ncf .*user=.*item="),
        (lambda: build_untrained_model("custom_terms:absent"), "'custom_terms'.*'absent'"),
        (lambda: build_untrained_model("missing_module:terms"), "'missing_module:terms'.*'missing_module'"),
        (lambda: build_untrained_model("custom_terms:compute_3d_terms"), r"\(batch, n\).*\[\(None, 4, 16\)\]"),
        (lambda: build_model(ModelConfig("gbfm"), rows=4, fields=2, task="binary"), "gbfm .*fit_gbfm"),
        (lambda: ModelConfig("custom_terms:terms()"), r"custom_terms:terms\(\)"),
        (lambda: ModelConfig(CUSTOM_MODEL, hidden=(8,)), "hidden"),
        (lambda: ModelConfig("ffm", dim=64), r"dim.*\b1\b.*\b16\b"),
        (lambda: ModelConfig("dcnv2", depth=50), r"depth.*\b1\b.*\b6\b"),
    ],
)
def test_build_rejects_invalid_config(build, message):
    with pytest.raises(ValueError, match=message):
        build()
