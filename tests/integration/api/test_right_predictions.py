"""Ordinary data on which the defaults must not predict nonsense."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

import fmzoo
from fmzoo.run_context import resolve_run_context

CITIES = ["São Paulo", "Zürich", "Oslo", "Lima", "Rome"]


@pytest.fixture(scope="module")
def ratings():
    """Older items, which have lower ids, are rated higher. Many ratings are at the limits of the scale."""
    rng = np.random.default_rng(0)
    user, item, age = rng.integers(60, size=6000), rng.integers(1, 300, 6000), 2 * rng.integers(10, 35, 6000)
    stars = 3 + 2 * np.sin(user) + (150 - item) / 100 + (age - 45) / 25 + rng.normal(0, 0.3, 6000)
    columns = {"user": [f"u{index}" for index in user], "item_id": item, "age": age, "city": rng.choice(CITIES, 6000)}
    return pd.DataFrame(columns | {"stars": stars.round().clip(1, 5)})


@pytest.fixture(scope="module")
def rating_run(ratings, tmp_path_factory):
    out = tmp_path_factory.mktemp("ratings")
    return fmzoo.train(ratings[:5000], valid=ratings[5000:], label="stars", model="fm", item="item_id", out=out)


@pytest.fixture(scope="module")
def rating_model(rating_run):
    return fmzoo.load(rating_run.out)


def test_a_new_ids_magnitude_says_nothing_and_a_new_quantitys_does(rating_model):
    row = {"user": "u0", "item_id": 150, "age": 44, "city": "Oslo"}
    new_ids = rating_model.predict(pd.DataFrame(row | {"item_id": [0, 99_999, -7]}))
    young, old = rating_model.predict(pd.DataFrame(row | {"age": [21, 67]}))
    assert len(set(new_ids)) == 1
    assert old > young + 0.5


@pytest.mark.parametrize(
    ("name", "options", "is_id"),
    [
        ("productId", {}, True),
        ("sku", {}, True),
        ("customer_no", {}, True),
        ("thing", {"item": ["thing", "city"]}, True),
        ("thing", {"join": pd.DataFrame({"thing": range(300), "size": np.arange(300) % 3})}, True),
        ("price", {"item": ["price", "user"]}, False),
        ("item_count", {}, False),
        ("paid", {}, False),
        ("listingid", {}, True),
        ("thing", {}, True),
        ("id_count", {}, False),
    ],
)
def test_an_integer_column_is_an_id_by_its_name_or_as_a_key(ratings, name, options, is_id):
    # Only a bare name keeps the consecutive numbers, which alone make an id.
    frame = ratings if (name, options) == ("thing", {}) else ratings.assign(item_id=ratings.item_id % 50)
    schema = resolve_run_context(
        frame.rename(columns={"item_id": name}), {"label": "stars", **options}, None
    ).config.data
    assert schema.ids == (name,) * is_id


def test_predictions_stay_on_the_rating_scale_and_ranking_uses_the_unclipped_score(rating_run, rating_model, ratings):
    predictions, scores = rating_model.predict(ratings), rating_model.explain(ratings).score
    assert scores.min() < 1
    assert scores.max() > 5
    np.testing.assert_allclose(predictions, scores.clip(1, 5), atol=1e-5)
    expected_rmse = np.sqrt(np.mean((predictions - ratings.stars)[5000:] ** 2))
    assert rating_run.metrics["rmse"] == pytest.approx(expected_rmse) == rating_model.evaluate(ratings[5000:])["rmse"]

    user, items = (
        pd.DataFrame({"user": ["u14"], "age": 68, "city": "Oslo"}),
        pd.DataFrame({"item_id": range(299, 0, -1)}),
    )
    top = rating_model.recommend(user, items, top=5, keys=["user", "item_id"])
    expected = items.item_id[rating_model.explain(user.merge(items, how="cross")).score.nlargest(5).index]
    assert top.item_id.tolist() == expected.tolist()
    assert set(top.prediction) == {5}


def test_a_price_is_not_clipped(regression):
    assert fmzoo.load(regression.out).saved_model.metadata.prediction_ranges == {}


def test_a_column_with_far_more_unknown_values_than_in_validation_is_reported(rating_model, ratings, capfd):
    rows = ratings[5000:]
    np.testing.assert_array_equal(
        rating_model.predict(rows.assign(user=rows.user + "\u00a0")), rating_model.predict(rows)
    )
    assert capfd.readouterr().err == ""
    decomposed = rows.assign(city=[unicodedata.normalize("NFD", city) for city in rows.city])
    oov_rate = rows.city.isin(CITIES[:2]).mean()
    for score in (rating_model.predict, rating_model.evaluate):
        score(decomposed)
        [line] = capfd.readouterr().err.splitlines()
        assert line.startswith(f"'city' is out of vocabulary in {oov_rate:.0%} of the rows, against 0% in validation")
    rating_model.predict(rows.assign(item_id=rows.item_id + 1000))
    assert "'item_id' is out of vocabulary in 100%" in capfd.readouterr().err


@pytest.mark.parametrize("ascending", [True, False])
@pytest.mark.parametrize(("name", "feature_type"), [("income", "whole"), ("event_id", "ignore")])
def test_a_quantity_by_which_the_file_is_sorted_is_no_row_id(name, feature_type, ascending):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {name: rng.lognormal(11, 0.6, 2000).astype(int), "region": list("NSEW") * 500, "y": [0, 1] * 1000}
    )
    assert (
        resolve_run_context(frame.sort_values(name, ascending=ascending), {"label": "y"}, None).config.data.features[
            name
        ]
        == feature_type
    )


def make_long_tail():
    """Ratings, a table in which each item has four ids, and the true mean rating of each user and item."""
    rng = np.random.default_rng(0)
    user_biases, item_biases = rng.normal(0, 0.4, 600), rng.normal(0, 0.4, 10_000)
    popularity = 1 / (np.arange(10_000) + 100) ** 1.3
    user, item = rng.integers(600, size=100_000), rng.choice(10_000, 100_000, p=popularity / popularity.sum())
    stars = (3.5 + user_biases[user] + item_biases[item] + rng.normal(0, 0.8, len(user))).round().clip(1, 5)
    ids = np.arange(10_000)
    items = {"name": [f"Name {i - (i % 200 == 1)}" for i in ids], "code": [f"c{i}" for i in ids], "ref": 7919 * ids}
    items = pd.DataFrame({"item": ids, **items, "tags": [f"t{i % 20}|t{(i + 7) % 20}" for i in ids]})
    items["code"] = items.code.where(ids % 10 > 0)
    true_means = (3.5 + user_biases[:, None] + item_biases).clip(1, 5)
    return pd.DataFrame({"user": user, "item": item, "stars": stars}), items, true_means


@pytest.mark.slow
def test_aliases_of_one_id_do_not_fill_the_top_10_with_rare_items(tmp_path):
    rows, items, true_means = make_long_tail()
    run = fmzoo.train(rows, join=items, label="stars", model="fm", item=list(items), epochs=4, out=tmp_path)
    assert run.config.data.aliases == dict.fromkeys(["name", "code", "ref"], "item")
    model = fmzoo.load(tmp_path)
    top = model.recommend(pd.DataFrame({"user": range(100)}), items)
    assert np.abs(top.prediction - true_means[top.user, top.item]).mean() < 0.3
    assert np.mean(np.bincount(rows.item, minlength=10_000)[top.item] <= 5) < 0.05
    with pytest.raises(fmzoo.InputError, match="'name' is an alias of 'item'"):
        model.embeddings("name")


def test_columns_that_only_follow_from_an_id_are_not_its_aliases():
    rng = np.random.default_rng(0)
    item = rng.integers(1000, size=20_000)
    columns = {"brand": item // 2, "item": item, "user": rng.integers(1000, size=len(item)), "title": item + 5000}
    assert resolve_run_context(pd.DataFrame(columns | {"y": item % 2}), {"label": "y"}, None).config.data.aliases == {
        "title": "item"
    }


def test_a_column_that_is_an_alias_only_in_the_first_rows_keeps_its_embeddings(monkeypatch):
    monkeypatch.setattr("fmzoo.tables.aliases.MAX_SAMPLE_ROWS", 5000)
    ad = np.random.default_rng(0).integers(300, size=6000)
    frame = pd.DataFrame({"ad_id": ad, "creative": ad + 1000 * (np.arange(6000) >= 5000), "y": ad % 2})
    assert resolve_run_context(frame, {"label": "y"}, None).config.data.aliases == {}


def format_sparse_lines(scales, is_fielded):
    rng = np.random.default_rng(0)
    values, group = rng.normal(size=(4000, 3)), rng.integers(5, size=4000)
    labels = (rng.logistic(size=4000) < 2 * values[:, 0] + 2 * values[:, 1] * np.sign(group - 1.5)).astype(int)
    lines = []
    for label, row, one_hot in zip(labels, values * scales, group, strict=True):
        entries = [*((i, i, f"{x:.5g}") for i, x in enumerate(row)), (3, 3 + one_hot, 1)]
        lines.append(" ".join([str(label), *(":".join(map(str, entry[not is_fielded :])) for entry in entries)]))
    return "\n".join(lines)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "scales"), [("fm", [1e-7, 1e6, 1e20]), ("deepfm", [3e5, 40, 1e-9]), ("gbfm", [1e9, 1e-4, 1e6])]
)
def test_sparse_values_of_any_scale_train_and_are_served_raw(write, tmp_path, model, scales):
    path = write(format_sparse_lines(scales, is_fielded=model == "gbfm"), "train.txt")
    run = fmzoo.train(path, label="label", model=model, refit=False, out=tmp_path / "run")
    # GBFM selects pairs by their ids, so it fits only the linear part here, at any scale: 0.82 on unscaled values.
    assert run.pushed
    assert run.metrics["auc"] > (0.8 if model == "gbfm" else 0.85)
    if model == "deepfm":
        assert fmzoo.train(path, label="label", warm_start=True, out=run.out).metrics["auc"] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-25, 1e28])
def test_labels_weights_and_features_of_any_scale_train(tmp_path, scale):
    x, group = np.random.default_rng(0).normal(size=3000), np.arange(3000) % 7
    frame = pd.DataFrame({"x": x * scale, "group": group, "weight": scale * (1 + group), "y": scale * (x + group / 2)})
    run = fmzoo.train(frame, label="y", weight="weight", numeric="x", prior_precision=6e4, max_epochs=4, out=tmp_path)
    assert run.pushed
    assert run.metrics["rmse"] < 0.3 * frame.y.std()
