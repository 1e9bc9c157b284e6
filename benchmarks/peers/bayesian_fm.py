"""myFM: a Bayesian FM fitted by Gibbs sampling, with a prior for each column."""

from pathlib import Path

import pandas as pd
from jobs import Measurements
from myfm import MyFMRegressor
from public_sets import PublicSet, score_predictions
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize

RANK, SWEEPS = 16, 200


def evaluate_myfm(data_set: PublicSet, data: Path) -> Measurements:
    """Trains on the set's training file, and returns the test metrics."""
    (train, labels), (test, test_labels) = data_set.read(data, "train"), data_set.read(data, "test")
    rows = pd.concat([train, test]).fillna("")
    # A list, such as the genres, has n entries of 1/n.
    columns = [normalize(CountVectorizer(token_pattern=r"[^|]+").fit_transform(rows[name]), "l1") for name in rows]
    one_hot = sparse.hstack(columns, format="csr")
    model = MyFMRegressor(rank=RANK)
    model.fit(one_hot[: len(train)], labels, n_iter=SWEEPS, group_shapes=[column.shape[1] for column in columns])
    return score_predictions(test_labels, model.predict(one_hot[len(train) :]).clip(labels.min(), labels.max()))
