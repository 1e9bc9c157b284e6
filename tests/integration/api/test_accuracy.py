"""One small public set for each training function. `make bench` measures the larger ones."""

import pytest

import fmzoo
from support import DATA, needs_data

pytestmark = [pytest.mark.slow, needs_data]


def test_deepfm_by_default(tmp_path):
    fmzoo.train(DATA / "adult" / "train.csv.gz", label="income", out=tmp_path)
    assert fmzoo.load(tmp_path).evaluate(DATA / "adult" / "test.csv.gz")["auc"] >= 0.9286  # CatBoost's.


@pytest.mark.parametrize(("model", "rmse"), [("fm", 0.905), ("gbfm", 0.93)])
def test_ratings_with_side_tables(model, rmse, tmp_path):
    train, test, *side_tables = (DATA / "ml-100k" / f"{name}.csv.gz" for name in ("train", "test", "users", "movies"))
    fmzoo.train(train, join=side_tables, label="rating", model=model, out=tmp_path)
    assert fmzoo.load(tmp_path).evaluate(test, join=side_tables)["rmse"] <= rmse


def test_retrieval_by_default(tmp_path):
    fmzoo.train(DATA / "lastfm" / "train.csv.gz", user="user", item="item", out=tmp_path)
    assert fmzoo.load(tmp_path).evaluate(DATA / "lastfm" / "test.csv.gz", top=20)["recall@20"] >= 0.275
