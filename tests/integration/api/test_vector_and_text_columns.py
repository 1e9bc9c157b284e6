"""One run whose side table has a title and a pretrained vector, scored on items that no training row has."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fmzoo
from fmzoo.pipeline.warm_start import read_warm_start_encoding
from fmzoo.serving import Client
from fmzoo.serving.server import serve
from serving_support import send_rest_request

ITEM_COUNT, TRAINED_ITEM_COUNT, ROW_COUNT = 1200, 800, 2400
SCALES, OFFSETS = np.array([1e-6, 1, 1e6, 1, 1, 0]), np.array([1, -50, 0, 0, 1e9, 0.1])


def generate_data():
    """Returns the items, the training rows, and one row for each other item. Title and vector are independent."""
    rng = np.random.default_rng(0)
    adjectives = rng.choice(["great", "épique", "dull", "скучный"], ITEM_COUNT)
    z_scores = rng.normal(size=(ITEM_COUNT, len(SCALES)))
    logits = np.where(np.isin(adjectives, ["great", "épique"]), 2, -2) + 1.5 * (z_scores[:, 0] - z_scores[:, 4])
    items = pd.DataFrame(
        {
            "item": [f"i{index}" for index in range(ITEM_COUNT)],
            "title": [f"The {word} film, no. {index}" for index, word in enumerate(adjectives)],
            "embedding": [vector if index % 20 else None for index, vector in enumerate(z_scores * SCALES + OFFSETS)],
            "tags": rng.choice(["a|b", "c"], ITEM_COUNT),
        }
    )
    items.loc[TRAINED_ITEM_COUNT:, "title"] = items.title.str.upper()
    indices = np.r_[rng.integers(TRAINED_ITEM_COUNT, size=ROW_COUNT), TRAINED_ITEM_COUNT:ITEM_COUNT]
    rows = pd.DataFrame(
        {
            "user": rng.choice(list("uvw"), len(indices)),
            "item": items.item[indices].to_numpy(),
            "click": (rng.logistic(size=len(indices)) < logits[indices]).astype(int),
        }
    )
    return items, rows[:ROW_COUNT], rows[ROW_COUNT:].merge(items)


ITEMS, TRAIN, TEST = generate_data()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    options = {"label": "click", "item": "item", "text": "title", "model": "fm", "epochs": 8}
    return fmzoo.train(TRAIN[:2000], valid=TRAIN[2000:], join=ITEMS, out=tmp_path_factory.mktemp("run"), **options)


@pytest.fixture(scope="module")
def model(run):
    return fmzoo.load(run.out)


@pytest.fixture(scope="module")
def ports(run):
    with serve(run.out) as ports:
        yield ports


def test_words_and_vectors_each_carry_signal_to_unseen_items(model):
    def compute_auc(**missing_columns):
        return roc_auc_score(TEST.click, model.predict(TEST.assign(**missing_columns)))

    assert not {*TEST.title.str.lower()} & {*TRAIN.merge(ITEMS).title.str.lower()}
    assert compute_auc() > 0.85
    assert compute_auc(embedding=None) > 0.7
    assert compute_auc(title=None) > 0.7
    assert compute_auc(title=None, embedding=None) == pytest.approx(0.5, abs=0.08)


def test_served_predictions_equal_offline_ones(model, ports):
    expected = model.predict(TEST)
    with Client(f"127.0.0.1:{ports.grpc}") as client:
        np.testing.assert_allclose(client.predict(TEST), expected, atol=1e-5)
        np.testing.assert_allclose(client.predict_by_key(TEST[["user", "item"]]), expected, atol=1e-5)
        ranked = client.rank(pd.DataFrame({"user": ["u"]}), TEST)[0]
    np.testing.assert_allclose(ranked, model.predict(TEST.assign(user="u")), atol=1e-5)


def test_an_example_has_its_vector_as_a_float_list(model, ports):
    rows = TEST[:2].assign(embedding=[None, [1.0, -49.5, 1e5, 0.25, 1e9, 0.5]]).drop(columns="click")
    examples = [row.dropna().to_dict() for _, row in rows.iterrows()]
    _, response = send_rest_request(ports, ":classify", {"signature_name": "classify", "examples": examples})
    np.testing.assert_allclose([classes[1][1] for classes in response["results"]], model.predict(rows), atol=1e-5)


@pytest.mark.parametrize("vector", ["1|2", "1|2|3|4|5|x", "1|2|3|4|5|nan"])
def test_invalid_vector_is_rejected_offline_and_served(model, ports, vector):
    row = {"user": "u", "item": "i1", "title": "", "tags": "", "embedding": vector}
    with pytest.raises(fmzoo.InputError, match="row 1, column 'embedding'"):
        model.predict(pd.DataFrame([row]))
    status, response = send_rest_request(ports, ":predict", {"instances": [row]})
    assert status == 400
    assert "of embedding is not a vector of 6 finite numbers" in response["error"]


def test_a_warm_start_inherits_the_training_rows_moments(run):
    vectors = np.stack(TRAIN[:2000].merge(ITEMS).embedding.dropna())
    mean, deviation = read_warm_start_encoding(str(run.saved_model), run.config).vector_moments["embedding"]
    np.testing.assert_allclose(mean, vectors.mean(axis=0), rtol=1e-12)
    np.testing.assert_allclose(deviation, vectors.std(axis=0), rtol=1e-6, atol=1e-14)


def test_embeddings_list_the_words(model):
    embeddings = model.embeddings("title")
    assert {"the", "épique", "скучный"} < {*embeddings.value}
    missing, unknown = embeddings.filter(regex=r"v\d").to_numpy()[-2:]
    assert not np.allclose(missing, unknown)
