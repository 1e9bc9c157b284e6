"""Ranking, recommendations, explanations and vectors, for each model of the zoo."""

import io
import json
import shutil

import keras
import numpy as np
import pandas as pd
import pytest

import fmzoo
from fmzoo.analysis import retrieval
from fmzoo.cli import main
from fmzoo.core.registry import LABELLED_MODELS, MODEL_SPECS
from fmzoo.serving import signature_caller
from support import ROOT, make_click_frame, run_python

pytestmark = pytest.mark.slow

ITEM = ["item", "genres", "prix (€)"]
CONTEXT = ["User ID", "age", "likes"]
USERS = pd.DataFrame(
    {
        "age": [30, 30, 41, np.nan, 55],
        "User ID": [*(10**12 + np.arange(4)), -5],
        "likes": ["x|y|z", "", "x", "q", "y"],
    }
)
ITEMS = pd.DataFrame(
    {
        "item": ["a", "b", "c", "=1+1", "-7"],
        "genres": ["drama", "comedy|war", "", "drama", "drama"],
        "prix (€)": [1.5, 2.5, np.nan, 9.0, 0.2],
    }
)
NEW_USER = USERS[-1:]
PAIRS = USERS.merge(ITEMS, how="cross")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The versions of one run directory, so that they share the cached steps before the Trainer."""
    out = tmp_path_factory.mktemp("zoo")
    frame = make_click_frame(2000).assign(likes=np.resize(["x|y", "z", "", "x"], 2000))[[*ITEM, *CONTEXT, "click"]]
    settings = {"linear": {"l2": 0.001}, "fm": {"l2": 0.001, "dim": 4}, "deepfm": {"l2": 1}, "gbfm": {}}
    return {
        name: fmzoo.train(
            frame,
            label="click",
            model=name,
            item=ITEM,
            user=["User ID", "age"],
            epochs=4,
            force=True,
            reset=True,
            refit=False,
            target_statistics=MODEL_SPECS[name].accepts_target_statistics,
            out=out,
            **settings.get(name, {"l2": 0.001}),
        )
        for name in LABELLED_MODELS
    }


@pytest.fixture(scope="module")
def models(runs):
    return {name: fmzoo.load(run.saved_model) for name, run in runs.items()}


@pytest.fixture(params=LABELLED_MODELS)
def zoo_model(models, request):
    return models[request.param]


def test_the_cpp_loader_runs_each_export_after_it_is_moved(runs, models, tmp_path):
    moved = [shutil.copytree(run.saved_model, tmp_path / name) for name, run in runs.items()]
    moved_run = runs["fm"].out.rename(tmp_path / "gone")
    try:
        request = json.dumps(
            [
                {"signature": "serving_default", "output": "prediction", "inputs": PAIRS.to_dict("list")},
                {"signature": "recommend", "output": "scores", "inputs": NEW_USER.to_dict("list")},
            ]
        )
        result = run_python(ROOT / "tests" / "integration" / "serving" / "cpp_loader.py", *moved, input=request)
    finally:
        moved_run.rename(runs["fm"].out)
    assert result.returncode == 0, result.stderr
    for model, (predictions, scores) in zip(models.values(), json.loads(result.stdout), strict=True):
        np.testing.assert_allclose(predictions, model.predict(PAIRS), atol=1e-5)
        np.testing.assert_allclose(scores, model.recommend(NEW_USER, top=101).prediction, atol=1e-5)


def test_ranking_gives_the_scores_of_the_tiled_rows(zoo_model):
    types = {item.name: item.serving_dtype.replace("string", "object") for item in zoo_model.declaration.columns}
    inputs = {name: USERS[name].to_numpy(types[name]) for name in CONTEXT}
    # Each user gets the items in another order.
    order = (np.arange(len(ITEMS)) + np.arange(len(USERS))[:, None]) % len(ITEMS)
    inputs |= {name: ITEMS[name].to_numpy(types[name])[order] for name in ITEM}
    tiled = np.take_along_axis(zoo_model.predict(PAIRS).reshape(order.shape), order, axis=1)
    np.testing.assert_allclose(zoo_model.saved_model.run(inputs, "rank")["prediction"], tiled, atol=1e-5)


@pytest.mark.parametrize("top", [2, 10])
def test_recommend_equals_brute_force(zoo_model, top, monkeypatch):
    monkeypatch.setattr(retrieval, "BLOCK_SCORES", 12)
    monkeypatch.setattr(signature_caller, "TILE_SIZE", 3)
    seen = PAIRS.iloc[[0, 1, 7, 15, 16, 17, 18, 19, 24]]
    all_pairs = PAIRS.assign(prediction=zoo_model.predict(PAIRS), index=PAIRS.index // len(ITEMS)).drop(seen.index)
    expected = all_pairs.sort_values(["index", "prediction"], ascending=[True, False]).groupby("index").head(top)
    repeated = pd.concat([ITEMS[:2], ITEMS])
    # As in a log: ids written as floats, and an age that has changed since.
    exclude = seen.astype({"User ID": float}).assign(age=20)
    actual = zoo_model.recommend(USERS, repeated, top=top, exclude=exclude, include_seen=True)
    assert list(actual) == ["User ID", "rank", "item", "prediction"]
    assert actual[["User ID", "item"]].to_numpy().tolist() == expected[["User ID", "item"]].to_numpy().tolist()
    assert actual["rank"].tolist() == (expected.groupby("index").cumcount() + 1).tolist()
    np.testing.assert_allclose(actual.prediction, expected.prediction, atol=1e-5)


def test_explanations_add_up_to_the_score(zoo_model):
    terms = zoo_model.explain(PAIRS)
    score = terms.pop("score")
    np.testing.assert_allclose(1 / (1 + np.exp(-score)), zoo_model.predict(PAIRS), atol=1e-5)
    np.testing.assert_allclose(terms.sum(axis=1), score, atol=1e-4)
    assert set(ITEM + CONTEXT) < set(terms)
    assert terms.bias.nunique() == 1
    assert terms.item.groupby(PAIRS.item).std().max() < 1e-6 < terms.item.std()


def test_each_model_has_its_expected_terms(models, runs):
    terms = {name: list(item.explain(PAIRS[:0])) for name, item in models.items()}
    assert [len(terms[name]) for name in ("linear", "fm")] == [8, 8 + 15]
    statistics = [f"statistics of {name}" for name in runs["deepfm"].fit["statistics"]]
    assert statistics
    assert terms["deepfm"] == [*terms["fm"], "network", *statistics]
    selected = {" x ".join(step["pair"]) for step in runs["gbfm"].fit["steps"] if step["kept"]}
    assert selected
    assert set(terms["gbfm"][8:]) == selected


def test_the_vectors_are_those_that_the_model_uses(models, runs):
    model = models["fm"]
    items, users = (model.embeddings(name) for name in ("item", "User ID"))
    assert list(items) == ["value", "kind", "v0", "v1", "v2", "v3"]
    assert sorted(items.value[:3]) == ["a", "b", "c"]
    assert items.kind.tolist() == ["known"] * 3 + [
        "missing",
        "unknown",
    ]
    [field] = (field for field in model.declaration.fields if field.name == "item")
    table = keras.saving.load_model(runs["fm"].keras_file).embedding.table.numpy()
    np.testing.assert_allclose(items.iloc[3:, 2:], table[[field.missing_index, field.oov_index], :4], atol=1e-6)

    user, item = (
        users.set_index("value").loc[str(10**12 + 1), "v0":],
        items.set_index("value").loc["b", "v0":],
    )
    assert model.explain(PAIRS[6:7])["User ID x item"][0] == pytest.approx(user @ item, abs=1e-5)
    assert models["gbfm"].embeddings("item").shape[1] % 8 == 2


def test_the_commands_write_csv_that_is_safe_in_a_spreadsheet(runs, models, write, capfd):
    def run_command(name, *arguments):
        assert main([name, str(runs["fm"].saved_model), *map(str, arguments)]) == 0
        return pd.read_csv(io.StringIO(capfd.readouterr().out))

    users, items, pairs = (write(rows.to_csv(index=False), f"{i}.csv") for i, rows in enumerate((USERS, ITEMS, PAIRS)))
    actual = run_command("recommend", "--users", users, "--items", items, "--include-seen")
    assert set(actual.item) == {"a", "b", "c", "'=1+1", "-7"}
    assert len(actual.merge(USERS)) == len(PAIRS)
    np.testing.assert_allclose(run_command("explain", pairs), models["fm"].explain(PAIRS), atol=1e-6)
    assert run_command("embeddings", "--field", "genres").kind.value_counts()["known"] == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda models: models["fm"].recommend(USERS.drop(columns="User ID"), ITEMS), "no column 'User ID'"),
        (lambda models: models["fm"].recommend(USERS, ITEMS[:0]), "no rows"),
        (lambda models: models["fm"].recommend(USERS, ITEMS, top=0), "at least 1"),
        (lambda models: models["fm"].recommend(USERS, ITEMS, exclude=USERS), "shares no column"),
        (
            lambda models: models["fm"].recommend(USERS, ITEMS, exclude=PAIRS[["User ID", "genres"]]),
            "'genres' does not identify",
        ),
        (lambda models: models["fm"].recommend(USERS, ITEMS.assign(item="a"), keys=["User ID", "item"]), "same 'item'"),
        (lambda models: models["fm"].embeddings("genre"), "did you mean 'genres'"),
        (lambda models: models["fm"].embeddings("prix (€)"), "no column of ids"),
        (lambda models: models["linear"].embeddings("item"), "no vectors"),
    ],
)
def test_invalid_arguments_raise_input_error(models, call, message):
    with pytest.raises(fmzoo.InputError, match=message):
        call(models)
