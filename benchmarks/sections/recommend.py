"""The top ten movies for every user of ml-1m with an FM: `recommend` against predicting every pair."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from jobs import Directories, Job, Measurements
from page import format_number, format_ratio, format_table
from processes import call_in_subprocess, time_call
from public_sets import RATINGS
from results import Results

import fmzoo

BLOCK = 500


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    yield Job(
        "ml-1m",
        "fmzoo",
        call_in_subprocess,
        time_recommend_and_predict,
        RATINGS["ml-1m"].get_file(directories.data, "train"),
        directories.create_empty_directory(),
    )


def time_recommend_and_predict(file: Path, out: Path) -> Measurements:
    """Times `recommend` against predicting every pair, and checks that the two agree."""
    ratings = pd.read_csv(file)
    users, movies = (ratings[[name]].drop_duplicates() for name in ("user_id", "movie_id"))
    fmzoo.train(ratings, label="rating", model="fm", item="movie_id", epochs=4, l2=2e-5, force=True, out=out)
    model = fmzoo.load(out)

    # `load` has warmed the signature behind `predict`. The first call warms those behind `recommend`.
    start, top = time.perf_counter(), model.recommend(users, movies, exclude=ratings)
    first_call = time.perf_counter() - start
    later_call = time_call(model.recommend, users, movies, exclude=ratings)

    predict_seconds, blocks = 0.0, []
    for first in range(0, len(users), BLOCK):
        pairs = users[first : first + BLOCK].merge(movies, how="cross")
        start = time.perf_counter()
        blocks.append(model.predict(pairs))
        predict_seconds += time.perf_counter() - start

    scores = np.concatenate(blocks).reshape(len(users), len(movies))
    user_index, movie_index = (pd.Index(ids.iloc[:, 0]).get_indexer for ids in (users, movies))
    scores[user_index(ratings.user_id), movie_index(ratings.movie_id)] = -np.inf
    np.testing.assert_allclose(top.prediction, -np.sort(-scores, axis=1)[:, :10].ravel(), atol=1e-5)
    np.testing.assert_allclose(top.prediction, scores[user_index(top.user_id), movie_index(top.movie_id)], atol=1e-5)
    return {
        "seconds": later_call,
        "speedup": predict_seconds / later_call,
        "first_speedup": predict_seconds / first_call,
    }


def format_results(results: Results) -> str:
    speeds = (format_ratio(results("ml-1m", "fmzoo", key)) for key in ("speedup", "first_speedup"))
    row = ["`recommend`", format_number(results("ml-1m", "fmzoo"), 2), *speeds]
    return format_table(["", "seconds", "speed", "speed of the first call"], [row])
