"""LightGBM and CatBoost with their defaults, told which columns are categorical."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier
from jobs import Measurements
from lightgbm import LGBMClassifier, early_stopping
from processes import time_call
from public_sets import PublicSet, score_predictions
from sklearn.model_selection import train_test_split

CORES = len(os.sched_getaffinity(0))
MAX_TREES, EARLY_STOPPING_ROUNDS = 2000, 50


def evaluate_lightgbm(data_set: PublicSet, data: Path) -> Measurements:
    """Trains with the defaults, and returns the test metrics."""
    model = LGBMClassifier(n_jobs=CORES).fit(*_read_with_categories(data_set, data, "train"))
    test, labels = _read_with_categories(data_set, data, "test")
    return score_predictions(labels, model.predict_proba(test)[:, 1], test.get(data_set.group))


def evaluate_lightgbm_early_stopping(data_set: PublicSet, data: Path) -> Measurements:
    """As `evaluate_lightgbm` with early stopping, since the default 100 trees are too few for some sets."""
    train, labels = _read_with_categories(data_set, data, "train")
    if data_set.get_file(data, "valid").exists():
        valid, valid_labels = _read_with_categories(data_set, data, "valid")
    else:
        train, valid, labels, valid_labels = train_test_split(train, labels, test_size=0.1, random_state=0)
    model = LGBMClassifier(n_estimators=MAX_TREES, n_jobs=CORES)
    model.fit(train, labels, eval_set=[(valid, valid_labels)], callbacks=[early_stopping(EARLY_STOPPING_ROUNDS)])
    test, labels = _read_with_categories(data_set, data, "test")
    return score_predictions(labels, model.predict_proba(test)[:, 1], test.get(data_set.group))


def evaluate_catboost(data_set: PublicSet, data: Path) -> Measurements:
    """Trains with the defaults, and returns the test metrics and the seconds of training alone."""
    (train, labels), (test, test_labels) = data_set.read(data, "train"), data_set.read(data, "test")
    missing_values = dict.fromkeys(_list_categorical_columns(train), "")
    model = CatBoostClassifier(cat_features=list(missing_values), thread_count=CORES, allow_writing_files=False)
    seconds = time_call(model.fit, train.fillna(missing_values), labels)
    predictions = model.predict_proba(test.fillna(missing_values))[:, 1]
    return score_predictions(test_labels, predictions, test.get(data_set.group)) | {"seconds": seconds}


def _read_with_categories(data_set: PublicSet, data: Path, split: str) -> tuple[pd.DataFrame, np.ndarray]:
    frame, labels = data_set.read(data, split)
    return frame.astype(dict.fromkeys(_list_categorical_columns(frame), "category")), labels


def _list_categorical_columns(frame: pd.DataFrame) -> list[str]:
    return list(frame.select_dtypes(exclude="number"))
