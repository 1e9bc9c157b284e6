"""Compares FM, DeepFM and GBFM with NumPy reference implementations."""

from itertools import combinations

import numpy as np

from fmzoo.models import FM, GBFM, MLP, DeepFM

WIDTHS = [1, 1, 3, 2, None]
SEGMENT_IDS = np.array([0, 1, 2, 2, 2, 3, 3, 4, 4, 4])
ROWS_PER_FIELD = 6
ROWS = ROWS_PER_FIELD * len(WIDTHS)


def make_inputs(batch_size=8):
    rng = np.random.default_rng(0)
    indices = SEGMENT_IDS * ROWS_PER_FIELD + rng.integers(ROWS_PER_FIELD, size=(batch_size, len(SEGMENT_IDS)))
    return {"indices": indices.astype("int32"), "values": rng.random(indices.shape).astype("float32")}


def assign_random_weights(model):
    rng = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(rng.normal(scale=0.4, size=weight.shape))
    return model


def build_gbfm():
    pairs = [(0, 4), (2, 3), (0, 4)]
    model = GBFM(rows=ROWS, fields=WIDTHS, sizes=[ROWS_PER_FIELD] * 5, pairs=pairs, dim=3, task="regression")
    model.index_remapper.levels.assign(np.where(np.arange(ROWS) == 2, -1, np.arange(ROWS) % ROWS_PER_FIELD))
    return model


def compute_fm_logits(model, inputs):
    table = model.embedding.table.numpy()
    v, w, w0 = table[:, :-1], table[:, -1], float(model.score.bias)
    for indices, values in zip(inputs["indices"], inputs["values"], strict=True):
        x = np.zeros(ROWS)
        np.add.at(x, indices, values)
        pairs = [(i, j) for i, j in combinations(range(ROWS), 2) if i // ROWS_PER_FIELD != j // ROWS_PER_FIELD]
        yield w0 + w @ x + sum(v[i] @ v[j] * x[i] * x[j] for i, j in pairs)


def test_fm_equals_the_formula_on_the_dense_one_hot_vector():
    model, inputs = assign_random_weights(FM(rows=ROWS, fields=WIDTHS, dim=3, task="regression")), make_inputs()
    np.testing.assert_allclose(model(inputs)[:, 0], list(compute_fm_logits(model, inputs)), atol=1e-5)


def test_gbfm_has_two_separate_tables_for_each_term():
    model, inputs = assign_random_weights(build_gbfm()), make_inputs(batch_size=20)
    tables = model.embedding.table.numpy().reshape(-1, ROWS_PER_FIELD, 4)
    x = np.zeros((20, ROWS))
    np.add.at(x, (np.arange(20)[:, None], inputs["indices"]), inputs["values"])
    assert x[:, 2].any()
    x[:, 2] = 0  # Never seen in training.
    copies = model.index_remapper.copies
    embeddings = [np.split(x, 5, axis=1)[field] @ table for field, table in zip(copies, tables, strict=True)]
    assert [(copies[p], copies[q]) for p, q in model.pair_outputs] == [(0, 4), (2, 3), (0, 4)]
    products = sum((embeddings[p][:, :-1] * embeddings[q][:, :-1]).sum(axis=1) for p, q in model.pair_outputs)
    expected = float(model.score.bias) + sum(embedding[:, -1] for embedding in embeddings) + products
    np.testing.assert_allclose(model(inputs)[:, 0], expected, atol=1e-5)


def test_deepfm_adds_a_network_on_the_same_vectors_before_the_sigmoid():
    model, inputs = assign_random_weights(DeepFM(rows=ROWS, fields=WIDTHS, dim=3, hidden=[5])), make_inputs()
    [network] = (layer for layer in model.layers if isinstance(layer, MLP))
    kernel, gamma, beta, mean, variance, output_kernel = network.get_weights()
    weighted = model.embedding.table.numpy()[inputs["indices"], :-1] * inputs["values"][..., None]
    vectors = np.hstack([weighted[:, field == SEGMENT_IDS].sum(axis=1) for field in range(len(WIDTHS))])
    deep = np.maximum((vectors @ kernel - mean) / np.sqrt(variance + 1e-3) * gamma + beta, 0) @ output_kernel
    logits = np.array(list(compute_fm_logits(model, inputs))) + deep[:, 0]
    assert np.abs(deep).max() > 0.01
    np.testing.assert_allclose(model(inputs)[:, 0], 1 / (1 + np.exp(-logits)), atol=1e-5)
