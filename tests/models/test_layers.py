"""Tests of the layers. `test_install.py` runs this file on JAX and PyTorch, so it must not import TensorFlow."""

import doctest
import runpy
import sys
from itertools import combinations, product
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops

from fmzoo import models
from fmzoo.models import (
    CIN,
    DIN,
    FM,
    MLP,
    BilinearFusion,
    CrossNetwork,
    DeepFM,
    FFMLayer,
    FieldEmbedding,
    FieldGate,
    FMLayer,
    FwFMLayer,
    MFLayer,
    MixtureOfExperts,
    PairProducts,
    RecencyEncoder,
    Score,
    TargetAttention,
)
from fmzoo.models.layers import CopyFields
from fmzoo.models.layers.statistics import StatisticsEmbedding, TargetStatistics, hash_cross

BATCH, FIELDS, DIM = 5, 4, 12
PAIRS = list(combinations(range(FIELDS), 2))
PUBLIC_LAYERS = {
    layer_class
    for layer_class in map(vars(models).get, models.__all__)
    if isinstance(layer_class, type) and not issubclass(layer_class, keras.Model)
}


# Each reference implementation takes the inputs of one row, followed by the layer's weights.
def compute_fm(v):
    return [sum(v[p] @ v[q] for p, q in PAIRS)]


def compute_fwfm(v, r):
    return [sum(r[p, q] * v[p] @ v[q] for p, q in PAIRS)]


def compute_ffm(v):
    by_partner = [np.split(field, FIELDS) for field in v]
    return [sum(by_partner[p][q] @ by_partner[q][p] for p, q in PAIRS)]


def compute_mf(v, h=1.0):
    return [np.sum(h * (v[0] + v[3]) * v[1])]


def compute_cin(v, *kernels):
    maps, pooled = v, []
    for w in kernels:
        index_pairs = list(product(range(len(maps)), range(FIELDS)))
        maps = [sum(w[i, j, h] * maps[i] * v[j] for i, j in index_pairs) for h in range(w.shape[2])]
        pooled += [feature_map.sum() for feature_map in maps]
    return pooled


def compute_cross(v, *weights):
    x = v.ravel()
    for w, b in zip(weights[::2], weights[1::2], strict=True):
        x = v.ravel() * (x @ w + b) + x
    return x


def compute_gate(context, v, w1, b1, w2, b2):
    return 2 / (1 + np.exp(-(np.maximum(context @ w1 + b1, 0) @ w2 + b2))).reshape(v.shape) * v


def compute_mlp(v, kernel, gamma, beta, mean, variance, output_kernel):
    return np.maximum((v.ravel() @ kernel - mean) / np.sqrt(variance + 1e-3) * gamma + beta, 0) @ output_kernel


def compute_unnormalized_mlp(v, kernel, bias):
    return np.maximum(v.ravel() @ kernel + bias, 0)


def compute_fusion(streams, linear, kernel):
    heads = zip(np.split(streams[0], 2), kernel, np.split(streams[1], 2), strict=True)
    return np.concatenate(streams) @ linear + sum(x @ w @ y for x, w, y in heads)


def compute_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)


def normalize_rms(vector):
    return vector / (np.sqrt(np.mean(vector**2)) or 1)


def compute_attention(inputs, kernel, position_bias, output_kernel, output_bias, positions=range(FIELDS)):
    query, history = normalize_rms(inputs[0]), inputs[1]
    logits = [
        np.maximum(np.r_[query, key, query * key] @ kernel + position_bias[p], 0) @ output_kernel[:, 0] + output_bias[p]
        for p in positions
        for key in [history[p] / np.sqrt(np.mean(history[list(positions)] ** 2))]
    ]
    return compute_softmax(np.array(logits)) @ history[list(positions)]


def compute_recency(v, position_kernel, w1, b1, w2, b2):
    pooled = sum(position_kernel[p] * normalize_rms(v[p]) for p in range(FIELDS))
    return pooled + np.maximum(np.r_[pooled, normalize_rms(v[0])] @ w1 + b1, 0) @ w2 + b2


def compute_mixtures(v, *weights):
    *hidden, gate_inputs = np.split(compute_mlp(v, *weights[:5], np.eye(14)), [5, 10])
    experts = [compute_mlp(x, *weights[start : start + 5], np.eye(3)) for x, start in zip(hidden, (5, 10), strict=True)]
    return compute_softmax((gate_inputs @ weights[15]).reshape(3, 2)) @ experts


FIELD_LAYER_CASES = {
    "recency": (RecencyEncoder, {"units": 5}, compute_recency),
    "experts": (MixtureOfExperts, {"hidden": [5, 3], "experts": 2, "gates": 3, "gate_units": 4}, compute_mixtures),
    "fm": (FMLayer, {}, compute_fm),
    "fwfm": (FwFMLayer, {}, compute_fwfm),
    "ffm": (FFMLayer, {}, compute_ffm),
    "mf": (MFLayer, {"user": [0, 3], "item": [1]}, compute_mf),
    "gmf": (MFLayer, {"user": [0, 3], "item": [1], "weighted": True}, compute_mf),
    "pairs": (PairProducts, {"pairs": [(0, 2), (3, 1)]}, lambda v: [v[0] @ v[2], v[3] @ v[1]]),
    "cin": (CIN, {"maps": [3, 5, 2]}, compute_cin),
    "cross": (CrossNetwork, {"depth": 2}, compute_cross),
    "gate": (FieldGate, {"context": [2, 0]}, lambda v, *weights: compute_gate(v[[2, 0]].ravel(), v, *weights)),
    "constant gate": (FieldGate, {}, lambda v, *weights: compute_gate(np.ones(1), v, *weights)),
    "mlp": (MLP, {"hidden": [6], "outputs": 2}, compute_mlp),
    "headless mlp": (MLP, {"hidden": [6], "outputs": None, "normalize": False}, compute_unnormalized_mlp),
}
CASES = FIELD_LAYER_CASES | {
    "fusion": (BilinearFusion, {"heads": 2}, compute_fusion),
    "fusion of two outputs": (
        BilinearFusion,
        {"heads": 2, "outputs": 2},
        lambda streams, linear, kernel: [
            compute_fusion(streams, linear[:, k], np.split(kernel, 2, 2)[k]) for k in (0, 1)
        ],
    ),
    "attention": (TargetAttention, {"units": 5}, compute_attention),
    "score": (Score, {}, lambda terms, bias, center, scale: [center + scale * (bias + sum(map(np.sum, terms)))]),
    "embedding": (
        FieldEmbedding,
        {"rows": [3, 2], "dim": 4, "linear": False},
        lambda ids, table: table[np.add(ids, [0, 3])],
    ),
}


def draw_normal(*shape):
    return np.random.default_rng(shape).normal(scale=0.5, size=shape).astype("float32")


def to_numpy(tensor):
    return ops.convert_to_numpy(ops.cast(tensor, "float32"))


def make_inputs(case):
    if case == "embedding":
        return np.array([[0, 1], [2, 0], [1, 1], [2, 1], [0, 0]], "int32")
    if case == "attention":
        return [draw_normal(BATCH, DIM), draw_normal(BATCH, FIELDS, DIM)]
    return (
        draw_normal(BATCH, FIELDS, DIM) if case in FIELD_LAYER_CASES else [draw_normal(BATCH, 4), draw_normal(BATCH, 6)]
    )


def build_randomized_layer(case, **options):
    layer_class, arguments, _ = CASES[case]
    layer, rng = layer_class(**arguments, **options), np.random.default_rng(0)
    layer(make_inputs(case))
    for weight in layer.weights:
        weight.assign(rng.uniform(0.5 if "variance" in weight.name else -0.5, 0.6, weight.shape))
    return layer


def compute_expected_output(case, layer, inputs):
    rows = zip(*inputs, strict=True) if isinstance(inputs, list) else inputs
    return np.array([CASES[case][2](row, *layer.get_weights()) for row in rows])


def test_every_public_layer_has_a_case():
    assert {layer_class for layer_class, _, _ in CASES.values()} == PUBLIC_LAYERS


@pytest.mark.parametrize("case", CASES)
def test_layer_matches_its_reference_implementation(case):
    layer, inputs = build_randomized_layer(case), make_inputs(case)
    expected = compute_expected_output(case, layer, inputs)
    np.testing.assert_allclose(to_numpy(layer(inputs)), expected, atol=1e-5, rtol=1e-4)
    symbolic = keras.tree.map_structure(lambda array: keras.Input(array.shape[1:], dtype=array.dtype.name), inputs)
    assert layer(symbolic).shape == (None, *expected.shape[1:])
    assert expected.std(axis=0).max() > 0.01


@pytest.mark.parametrize("case", ["fm", "fwfm", "ffm", "gmf", "pairs"])
def test_pair_term_equals_the_output_with_other_fields_zeroed(case):
    layer, vectors = build_randomized_layer(case), make_inputs(case)
    terms = to_numpy(layer.compute_pair_terms(ops.array(vectors), FIELDS))
    for pair, term in zip(layer.list_pairs(FIELDS), terms.T, strict=True):
        pair_vectors = vectors * np.isin(range(FIELDS), pair)[:, None]
        np.testing.assert_allclose(term, compute_expected_output(case, layer, pair_vectors).sum(axis=1), atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.01), ("bfloat16", 0.05)])
@pytest.mark.parametrize("case", CASES)
def test_mixed_precision_keeps_the_weights_in_float32(case, dtype, tolerance):
    layer, inputs = build_randomized_layer(case, dtype=f"mixed_{dtype}"), make_inputs(case)
    output, expected = layer(inputs), compute_expected_output(case, layer, inputs)
    assert keras.backend.standardize_dtype(output.dtype) == dtype
    assert all(weight.dtype == "float32" for weight in layer.weights)
    np.testing.assert_allclose(to_numpy(output), expected, atol=tolerance * np.abs(expected).max())


def test_the_fm_layer_neither_overflows_nor_cancels_in_half_precision():
    assert to_numpy(FMLayer(dtype="mixed_float16")(np.array([[[300.0], [0.5]]]))) == 150


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("case", FIELD_LAYER_CASES)
def test_a_field_that_an_embedding_masks_counts_as_zeros(case):
    layer, embedding = (
        build_randomized_layer(case),
        keras.layers.Embedding(9, DIM, mask_zero=True, weights=draw_normal(9, DIM)),
    )
    ids = np.array([[1, 2, 3, 0], [0, 4, 0, 5], [6, 7, 8, 1], [0, 0, 0, 0], [2, 0, 7, 7]])
    expected = compute_expected_output(case, layer, draw_normal(9, DIM)[ids] * (ids > 0)[..., None])
    np.testing.assert_allclose(to_numpy(keras.Sequential([embedding, layer])(ids)), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("case", ["fusion", "score"])
def test_masked_columns_count_as_zeros(case):
    layer, (x, y) = build_randomized_layer(case), make_inputs(case)
    expected = compute_expected_output(case, layer, [x, y * (y > 0)])
    np.testing.assert_allclose(to_numpy(layer([x, y], mask=[None, ops.array(y > 0)])), expected, atol=1e-5)


def test_attention_skips_masked_positions_and_gives_zeros_for_an_empty_history():
    layer, (candidates, histories) = build_randomized_layer("attention"), make_inputs("attention")
    mask = np.array([[1, 1, 0, 0], [0, 1, 0, 1], [1, 0, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0]], bool)
    expected = [
        compute_attention([candidate, history], *layer.get_weights(), np.flatnonzero(row_mask))
        for candidate, history, row_mask in zip(candidates[:-1], histories, mask, strict=False)
    ]
    outputs = to_numpy(layer([candidates, histories], mask=[None, ops.array(mask)]))
    np.testing.assert_allclose(outputs, [*expected, np.zeros(DIM)], atol=1e-5)


def test_din_with_several_labels_trains_with_keras_fit_and_reloads(tmp_path):
    keras.utils.set_random_seed(0)
    model = DIN(rows=5, fields=[3, 1], sequences=[0], candidate=1, task=["binary"] * 2, parents=[[], [0]], hidden=[4])
    indices = np.random.default_rng(0).integers(5, size=(64, 4), dtype="int32")
    inputs = {"indices": indices, "values": np.tile(np.float32([0.5, 0.5, 0, 1]), (64, 1))}
    model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy")
    losses = model.fit(inputs, np.float32(indices[:, 3:] > [1, 2]), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model.keras")
    predictions = to_numpy(keras.saving.load_model(tmp_path / "model.keras")(inputs))
    np.testing.assert_array_equal(predictions, to_numpy(model(inputs)))
    assert (predictions[:, 1] < predictions[:, 0]).all()


def test_out_of_range_id_maps_to_the_oov_row_and_masked_id_to_zeros():
    layer = build_randomized_layer("embedding")
    table, ids = layer.get_weights()[0], np.array([[3, 1], [-1, 2]])
    np.testing.assert_array_equal(to_numpy(layer(ids)), table[[[5, 4], [5, 5]]])
    np.testing.assert_array_equal(to_numpy(layer(ids, mask=ids == 1)), table[4] * (ids == 1)[..., None])


@pytest.mark.parametrize("convert", [np.array, list, ops.array])
def test_fractional_id_is_rejected_and_integral_float_is_accepted(convert):
    model, ids = FM(rows=[944, 2]), [[1, 0.1], [1, 0.9]]
    model.compile("adam", "binary_crossentropy")
    calls = [model.predict, lambda ids: model.fit(ids, np.ones(2)), lambda ids: model.evaluate(ids, np.ones(2))]
    for call in calls if convert is list else [*calls, model, FieldEmbedding([944, 2], 4)]:
        with pytest.raises(ValueError, match=r"integer.* 0\.1\b"):
            call(convert(ids))
    integer_ids = np.array([[943, 1]])
    np.testing.assert_array_equal(
        model.predict(integer_ids.astype(float), verbose=0), model.predict(integer_ids, verbose=0)
    )


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="PyTorch runs eagerly, and so raises the error")
def test_a_fractional_id_in_a_compiled_function_makes_its_row_nan():
    ids = np.array([[1, 0.5], [1, 1]], "float32")
    # Without an input layer, JAX would build the model by an eager call, which raises the error.
    sequential = keras.Sequential([keras.Input((2,)), FieldEmbedding([3, 2], 4, linear=False), FMLayer()])
    for model in (sequential, FM(rows=[3, 2])):
        assert np.isnan(model.predict_on_batch(ids)).ravel().tolist() == [True, False]


def test_float_ids_stay_exact_in_mixed_precision():
    layer = FieldEmbedding(3000, 2, linear=False, dtype="mixed_bfloat16")
    np.testing.assert_array_equal(to_numpy(layer(np.array([[2049.0]]))), to_numpy(layer(np.array([[2049]]))))


@pytest.mark.parametrize(
    ("fixed_widths", "list_count", "list_length"),
    [([1], 0, 1), ([5, 5, 1], 0, 1), ([3, 3, 1, 2, 2], 0, 1), ([2], 1, 3), ([1, 1, 3], 3, 2), ([], 2, 1)],
)
def test_embedding_sum_pools_the_entries_of_each_field(fixed_widths, list_count, list_length):
    segment_ids = np.array(
        [
            *np.repeat(range(len(fixed_widths)), fixed_widths),
            *[len(fixed_widths) + i for i in range(list_count)] * list_length,
        ]
    )
    indices, values = np.random.default_rng(0).integers(9, size=(3, len(segment_ids))), draw_normal(3, len(segment_ids))
    layer = FieldEmbedding(9, 2, widths=[*fixed_widths, *[None] * list_count], initializer="random_normal")
    weights, vectors = map(to_numpy, layer(indices, values))
    entries = layer.table.numpy()[indices] * values[..., None]
    expected = np.stack(
        [entries[:, segment_ids == field].sum(axis=1) for field in range(len(fixed_widths) + list_count)], axis=1
    )
    np.testing.assert_allclose(vectors, expected[..., :-1], atol=1e-6)
    np.testing.assert_allclose(weights, expected[..., -1], atol=1e-6)


@keras.saving.register_keras_serializable(package="tests")
class SubclassedModel(keras.Model):
    """Every layer in one model, because each compilation takes seconds."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embedding = FieldEmbedding([5] * FIELDS, DIM, initializer="random_normal")
        self.branches = [layer_class(**arguments) for layer_class, arguments, _ in FIELD_LAYER_CASES.values()]
        self.flatten, self.fusion, self.score = keras.layers.Flatten(), BilinearFusion(2), Score()

    def call(self, ids):
        weights, vectors = self.embedding(ids)
        terms = [self.flatten(branch(vectors)) for branch in self.branches]
        return self.score([self.fusion([weights, terms[-1]]), *terms])


def build_functional_model():
    ids = keras.Input((FIELDS,), dtype="int32")
    return keras.Model(ids, SubclassedModel().call(ids))


def build_sequential_model():
    embedding = FieldEmbedding([5] * FIELDS, DIM, linear=False, initializer="random_normal")
    return keras.Sequential([embedding, FieldGate([0]), CIN([2]), CrossNetwork(1), MLP([4]), Score()])


def build_sequential_fusion_model():
    embedding = FieldEmbedding([5] * FIELDS, DIM, initializer="random_normal")
    return keras.Sequential([keras.Input((FIELDS,), dtype="int32"), embedding, ToStreams(), BilinearFusion(2)])


@keras.saving.register_keras_serializable(package="tests")
class ToStreams(keras.Layer):
    def call(self, fields):
        return [fields[0], fields[1][:, 0]]


@pytest.fixture
def dtype_policy(request):
    keras.config.set_dtype_policy(request.param)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize(
    ("build", "dtype_policy"),
    [
        pytest.param(SubclassedModel, "float32", id="subclassed"),
        pytest.param(build_functional_model, "mixed_bfloat16", id="functional"),
        pytest.param(build_sequential_model, "float32", id="sequential"),
        pytest.param(build_sequential_fusion_model, "float32", id="sequential fusion"),
    ],
    indirect=["dtype_policy"],
)
def test_layers_train_with_keras_fit_and_reload(build, dtype_policy, tmp_path):
    keras.utils.set_random_seed(0)
    model, ids = build(), np.random.default_rng(0).integers(5, size=(64, FIELDS), dtype="int32")
    model(ids)
    initial_weights = [weight.numpy().copy() for weight in model.trainable_weights]
    model.compile(keras.optimizers.SGD(0.001), "mse")
    losses = model.fit(ids, (ids[:, :1] > ids[:, 1:2]).astype("float32"), epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    pairs = zip(model.trainable_weights, initial_weights, strict=True)
    assert [weight.path for weight, initial in pairs if np.array_equal(weight.numpy(), initial)] == []
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        to_numpy(keras.saving.load_model(tmp_path / "model.keras")(ids)), to_numpy(model(ids))
    )


def test_deepfm_fits_integer_ids():
    keras.utils.set_random_seed(0)
    ids = np.random.default_rng(0).integers([6, 4], size=(1000, 2))
    clicks = (ids[:, 0] + ids[:, 1]) % 2
    model = DeepFM(rows=ids.max(axis=0) + 1)
    model.compile("adam", "binary_crossentropy")
    model.fit(ids, clicks, epochs=4, verbose=0)
    np.testing.assert_array_equal(model.predict(ids, verbose=0)[:, 0].round(), clicks)
    assert model.embedding.rows == 6 + 4 + 1


def test_the_example_learns(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "layers.py"))
    assert float(capsys.readouterr().out.split()[-1]) > 0.85


@pytest.mark.parametrize("case", CASES)
def test_wrong_rank_error_has_the_expected_and_received_shapes(case):
    layer_class, arguments, _ = CASES[case]
    with pytest.raises(ValueError, match=rf"{layer_class.__name__} .*\(batch, .*\(7,\)"):
        layer_class(**arguments)(np.ones(7))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: FMLayer()(np.ones((2, 3))), r"\(batch, fields, dim\).*\(2, 3\)"),
        (lambda: FwFMLayer()(keras.Input((None, 3))), r"`fields`.*\(None, None, 3\)"),
        (lambda: build_randomized_layer("fwfm")(np.ones((2, 3, DIM))), "axis 1 .* 4"),
        (lambda: FFMLayer()(np.ones((2, 3, 4))), r"\(batch, fields, fields \* dim\).*\(2, 3, 4\)"),
        (lambda: MFLayer([0], [3])(np.ones((2, 3, 4))), r"\[0, 3\).* 3\."),
        (lambda: MFLayer([0], [0, 1]), r"`user`.*`item`.*\[0\].*\[0, 1\]"),
        (lambda: PairProducts([(0, -1)])(np.ones((2, 3, 4))), r"\[0, 3\).* -1"),
        (lambda: PairProducts([]), r"`pairs`.*\[\]"),
        (lambda: BilinearFusion(4)([np.ones((2, 4)), np.ones((2, 6))]), "heads=4.* 4 .* 6"),
        (lambda: CIN([]), "`maps`.* 1"),
        (lambda: CrossNetwork(0), "`depth`.* 1.* 0"),
        (lambda: MLP([8, 0]), "`hidden`.* 1.* 0"),
        (lambda: FieldEmbedding([5, 5], 2)(np.ones((2, 3), int)), r"\(batch, 2\).*\(2, 3\)"),
        (lambda: FieldEmbedding(5, 2, widths=[1, 2])(np.ones((2, 4), int)), r"\(batch, 3\).*`widths`.*\(2, 4\)"),
        (lambda: FieldEmbedding(5, 2, widths=[None, 1]), r"`widths`.*\[None, 1\]"),
        (lambda: FieldEmbedding(0, 2), "`rows`.* 1.* 0"),
        (lambda: FieldEmbedding(5, 0, linear=False), "`dim`.* 1.* 0"),
        (lambda: DeepFM(rows=10), "rows=10.*fields=None"),
    ],
)
def test_invalid_argument_or_shape_is_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("layer_class", sorted(PUBLIC_LAYERS | {CopyFields}, key=str))
def test_docstring_examples(layer_class):
    results = doctest.testmod(sys.modules[layer_class.__module__])
    assert "Example:" in layer_class.__doc__
    assert results.attempted
    assert not results.failed


def test_target_statistics_look_up_each_cross_and_embed_its_features():
    codes = np.array([[7, -(2**31)], [7, 5], [9, 5]], "int32")
    keys = [hash_cross([codes[:1, 0]], 0), hash_cross([codes[1:2, 0], codes[1:2, 1]], 1)]
    layer = TargetStatistics([(0,), (0, 1)], size=2, task="regression", scale=2)
    layer.keys.assign(keras.ops.concatenate(keys))
    layer.totals.assign([[2, 4], [1, -3]])
    counts, sums = np.array([[2, 0], [2, 1], [0, 0]]), np.array([[4, 0], [4, -3], [0, 0]])
    expected = 2 * np.stack(
        [sums / (counts + 2), sums / (counts + 20), np.log1p(counts) / 2, 1 / (1 + counts)], axis=-1
    )
    np.testing.assert_allclose(keras.ops.convert_to_numpy(features := layer(codes)), expected, atol=1e-6)

    selection = {"crosses": layer.crosses, "crosses_per_field": 3, "field_indices": [1], "targets": []}
    embedding = StatisticsEmbedding(selection, rows=3 + 12, dim=2, widths=[1, 1], initializer="random_normal")
    _, vectors = embedding(np.array([[2, 0], [2, 1], [0, 2]], "int32"), np.ones((3, 2), "float32"), features)
    table = keras.ops.convert_to_numpy(embedding.table)[:, :-1]
    expected_vectors = np.stack([expected.reshape(3, 8) @ table[3:11], table[:3]], axis=1)
    np.testing.assert_allclose(keras.ops.convert_to_numpy(vectors), expected_vectors, atol=1e-6)
