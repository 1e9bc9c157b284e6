"""Files as users have them, from the reader to a model's answers."""

import gzip
import io
import json
from itertools import combinations

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import mean_squared_error

import fmzoo
from fmzoo.cli import main
from fmzoo.options import build_reading_config
from fmzoo.run_context import resolve_run_context
from fmzoo.serving import Client
from fmzoo.serving.server import serve
from fmzoo.tables.sources import TableReader
from fmzoo.tables.split_hash import read_batches_with_split_hash
from fmzoo.transform.ops import hash_strings
from serving_support import send_rest_request
from support import make_click_frame

CLEAN = make_click_frame(120).astype({"User ID": "Int64"})
TEXT = CLEAN.to_csv(index=False)
UPPERCASE_NAMES = {name: f" {name.upper()} " for name in CLEAN}
FORMS = {
    "byte-order mark": ("\ufeff" + TEXT, {}),
    "CRLF": (TEXT.replace("\n", "\r\n"), {}),
    "decimal commas": (CLEAN.to_csv(index=False, sep=";", decimal=","), {}),
    "title": ("Clicks, May 2024\n\n" + TEXT, {}),
    "sep line": ("sep=;\n" + CLEAN.to_csv(index=False, sep=";"), {}),
    "empty rows": (TEXT.replace("\n", "\n\n"), {}),
    "bare separators": (TEXT + ",,,,,,,,,\n" * 3, {}),
    "other case": (CLEAN.rename(columns=UPPERCASE_NAMES).to_csv(index=False), {}),
    "other order": (CLEAN.iloc[:, ::-1].to_csv(index=False), {}),
    "Yes and yes": (TEXT.replace("yes", "Yes", 20), {}),
    "ids as floats": (CLEAN.astype({"User ID": float, "age": float}).to_csv(index=False), {}),
    "Parquet": (CLEAN.to_parquet(), {}),
    "gzip": (gzip.compress(TEXT.encode()), {}),
    "cp1252": (TEXT.encode("cp1252"), {"encoding": "cp1252"}),
    "no header": (CLEAN.to_csv(index=False, header=False, sep="\t"), {"columns": list(CLEAN)}),
}


def read_for_training(path, **reading):
    """All that the pipeline gets of a file: the feature types, and the parsed rows with their split hashes."""
    schema = resolve_run_context(path, {"label": "click", **reading}, None).config.data
    rows = pa.Table.from_batches(
        read_batches_with_split_hash(TableReader(build_reading_config(reading)).open_tables(path), schema, hash_strings)
    )
    feature_types = {name.casefold(): feature_type for name, feature_type in schema.features.items()}
    return feature_types, schema.positive, {name.casefold(): rows[name].to_pylist() for name in rows.column_names}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_trains_and_predicts_as_the_clean_one(form, write, model):
    content, reading = FORMS[form]
    path, clean = write(content, "saved"), write(TEXT)
    assert read_for_training(path, **reading) == read_for_training(clean)
    assert np.array_equal(model.predict(path, **reading), model.predict(clean))


def test_a_numeric_column_may_be_empty_in_one_file_and_integer_in_another(write):
    files = [
        write(f"size,y\n{value},0\n{value},1\n" + f"{value},1\n" * 3, f"{value}.csv") for value in ("", "1", "1.5")
    ]
    schema = resolve_run_context(files, {"label": "y", "numeric": "size"}, None).config.data
    sizes = pa.Table.from_batches(read_batches_with_split_hash(TableReader().open_tables(files), schema, hash_strings))[
        "size"
    ]
    assert sizes.type == pa.float64()
    assert sizes.to_pylist()[::5] == [None, 1, 1.5]


CONFIG = """
data: {label: rating, time: at, weight: trust, item: [movie, title, genres]}
reading:
  columns: [user, movie, rating, at, trust]
  join:
    - {file: users.dat, columns: [user, born]}
    - {file: movies.dat, columns: [movie, title, genres], encoding: latin-1}
model: {name: fm, dim: 4}
training: {l2: 0.001, epochs: 8}
"""


@pytest.mark.slow
def test_three_headerless_files_with_times_and_weights(write, tmp_path, capfd):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"user": rng.integers(31, size=3000), "movie": rng.integers(20, size=3000), "rating": 0})
    rows = rows.assign(at=978_300_000 + 3600 * rng.permutation(3000), trust=rng.integers(3, size=3000))
    at = pd.to_datetime(rows["at"], unit="s").dt
    rows["rating"] = np.where(rows.trust, 1 + rows.movie % 2 + (at.weekday > 4) + (at.hour > 12), 100)
    ratings = write(rows.to_csv(index=False, header=False).replace(",", "::"), "ratings.dat")
    write("".join(f"{i}::{13 + i % 9}/02/19{50 + i}\n" for i in range(30)), "users.dat")
    movies = write("".join(f"{i}::Léon, {i}::War|{i % 3}\n" for i in range(20)).encode("latin-1"), "movies.dat")
    config, out = write(CONFIG, "movies.yaml"), tmp_path / "run"

    run = fmzoo.train(ratings, config=config, refit=False, out=out)
    assert f"users.dat on 'user': {(rows.user == 30).sum()} of 3,000 rows found no match" in capfd.readouterr().err
    inputs = fmzoo.load(out).saved_model.signatures["serving_default"].inputs
    assert set(inputs) == {"user", "movie", "at", "born", "title", "genres"}

    def run_command(*arguments):
        assert main([*map(str, arguments), "--config", str(out / "fmzoo.yaml")]) == 0
        return capfd.readouterr().out

    rows["prediction"] = pd.read_csv(io.StringIO(run_command("predict", out, ratings))).prediction
    for metrics, expected_rows in [
        (run.metrics, rows.nlargest(300, "at")),
        (json.loads(run_command("evaluate", out, ratings, "--json")), rows),
    ]:
        assert metrics["rmse"] ** 2 == pytest.approx(
            mean_squared_error(expected_rows.rating, expected_rows.prediction, sample_weight=expected_rows.trust),
            rel=1e-3,
        )
    assert run.metrics["rmse"] < 0.25
    assert "at (hour) x movie" in run_command("explain", out, ratings)
    frame = pd.DataFrame({"user": [3], "movie": 1, "at": 0, "born": "16/02/1953", "title": "", "genres": "War"})
    with serve(out) as ports, Client(f"127.0.0.1:{ports.grpc}") as client:
        assert client.predict(frame) == pytest.approx(fmzoo.load(out).predict(frame), abs=1e-5)
    visitors = write("user,at\n3,978300000\n")
    output = run_command("recommend", out, "--users", visitors, "--items", movies, "--top", "3")
    assert [movie % 2 for movie in pd.read_csv(io.StringIO(output)).movie] == [1, 1, 1]


@pytest.mark.slow
def test_an_fm_from_libfm_text_scores_by_the_textbook_formula(write, tmp_path):
    rng = np.random.default_rng(0)
    rows = [{int(i): round(rng.normal(), 3) for i in rng.choice(12, rng.integers(1, 6), False)} for _ in range(3000)]
    lines = [" ".join(f"{i}:{x}" for i, x in row.items()) for row in rows]
    labels = [row.get(0, 0) + 2 * row.get(1, 0) * row.get(2, 0) for row in rows]
    path = write("".join(f"{label} {line}\n" for label, line in zip(labels, lines, strict=True)), "train.libfm")
    run = fmzoo.train(path, label="label", model="fm", dim=4, l2=1e-4, epochs=10, refit=False, out=tmp_path / "run")
    assert run.metrics["rmse"] < 0.3 * np.std(labels)

    network, first = keras.saving.load_model(run.keras_file), run.config.data.first_vocabulary_index
    tokens = [line.split("\t")[3] for line in (run.saved_model / "assets" / "vocabulary").read_text().splitlines()]
    table = {i: network.embedding.table.numpy()[first + tokens.index(str(i))] for i in range(12)}
    bias, center, scale = (float(weight) for weight in network.score.weights)

    def compute_textbook_score(row):
        pairs = sum(table[i][:-1] @ table[j][:-1] * row[i] * row[j] for i, j in combinations(row, 2))
        return center + scale * (bias + sum(table[i][-1] * x for i, x in row.items()) + pairs)

    expected = [compute_textbook_score(row) for row in rows[:200]]
    np.testing.assert_allclose(fmzoo.load(run.out).predict(path)[:200], expected, atol=1e-4)
    with serve(run.out) as ports:
        _, response = send_rest_request(ports, ":predict", {"inputs": {"features": lines[:200]}})
    np.testing.assert_allclose(response["outputs"]["prediction"], expected, atol=1e-4)
