"""What users stored with a release opens in this one. `fixtures/make_runs.py` wrote the archives."""

import dataclasses
import io
import shutil
import tarfile

import keras
import numpy as np
import pandas as pd
import pytest
import yaml

import fmzoo
from fmzoo.core.schema import FeatureSchema
from fmzoo.options import build_config
from fmzoo.pipeline.config import SECTIONS, Config
from fmzoo.run_context import resolve_run_context
from fmzoo.serving import Client, metadata, publishing
from fmzoo.serving.server import serve
from fmzoo.summaries import describe_versions
from serving_support import send_rest_request
from support import ROOT

MODEL_NAMES = ["deepfm", "fm", "gbfm"]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    with tarfile.open(ROOT / "tests" / "fixtures" / "format-1.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(params=MODEL_NAMES)
def stored_run(release, request):
    return release / request.param


def train_again(stored_run, output_directory, **options):
    """On the same file, so the split hashes must be the release's, or its training rows would be held out."""
    shutil.copytree(stored_run, output_directory)
    config_path = output_directory / "fmzoo.yaml"
    run = fmzoo.train(
        stored_run.parent / "train.csv", config=config_path, out=output_directory, epochs=1, refit=False, **options
    )
    stored = yaml.safe_load((stored_run / "serving/1/assets.extra/history/verdict.json").read_text())["record"]
    assert run.verdict.checks[0].rule == f"no worse than version 1 ({stored['value']:.4f})"
    assert not run.warnings
    return run


def test_the_archive_has_no_machine_path(release):
    for path in filter(lambda path: path.is_file(), release.rglob("*")):
        assert not any(prefix in path.read_bytes() for prefix in (b"/tmp/", b"/home/", b"/root/", b"/work/")), path


def test_a_stored_version_predicts_explains_and_embeds_the_same(stored_run):
    model, rows, expected = fmzoo.load(stored_run), stored_run.parent / "new.csv", stored_run / "expected"
    np.testing.assert_allclose(model.predict(rows), np.load(expected / "predictions.npy"), atol=1e-5)
    for name, table in {"explanations": model.explain(rows), "embeddings": model.embeddings("user")}.items():
        actual = pd.read_csv(io.StringIO(table.to_csv(index=False)))
        pd.testing.assert_frame_equal(actual, pd.read_csv(expected / f"{name}.csv"), atol=1e-5)


def test_a_stored_version_recommends_its_highest_predictions(stored_run):
    model, rows = fmzoo.load(stored_run), pd.read_csv(stored_run.parent / "new.csv", dtype=str)
    users, items = rows.drop(columns=["item", "tags"])[5:6], rows[["item", "tags"]].dropna().drop_duplicates("item")
    expected = np.sort(model.predict(users.merge(items, how="cross")))[::-1][:3]
    np.testing.assert_allclose(model.recommend(users, items, top=3, keys=["user", "item"]).prediction, expected, 1e-5)


def test_a_stored_version_is_served(stored_run):
    with serve(stored_run) as ports, Client(f"127.0.0.1:{ports.grpc}") as client:
        predictions = client.predict(stored_run.parent / "new.csv")
    np.testing.assert_allclose(predictions, np.load(stored_run / "expected" / "predictions.npy"), atol=1e-5)


def test_a_stored_keras_file_predicts_the_same(stored_run):
    network = keras.saving.load_model(stored_run / "versions" / "1" / "model.keras")
    with np.load(stored_run / "expected" / "keras.npz") as expected:
        predictions = network({name: expected[name] for name in ("indices", "values")})
        np.testing.assert_allclose(predictions, expected["predictions"], atol=1e-5)


def test_a_stored_configuration_keeps_every_key(stored_run):
    stored = yaml.safe_load((stored_run / "fmzoo.yaml").read_text())
    rewritten = yaml.safe_load(build_config({"config": stored_run / "fmzoo.yaml"}).to_yaml())
    for section in stored.keys() - {"format"}:
        assert {key: rewritten[section][key] for key in stored[section]} == stored[section]


@pytest.mark.slow
def test_a_stored_gbfm_is_the_gates_baseline(release, tmp_path):
    run = train_again(release / "gbfm", tmp_path / "run", model="linear", l2=0.01)
    assert not run.pushed
    assert not run.verdict.checks[0].passed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepfm", "fm"])
def test_a_stored_version_is_the_gates_baseline_and_a_warm_start_restores_its_weights(release, name, tmp_path):
    run = train_again(release / name, tmp_path / "run", warm_start=True, learning_rate=1e-9)
    assert run.version == 2
    assert run.fit["warm_start"]
    before, after = (fmzoo.load(run.out / "serving" / version).explain(release / "new.csv")[4:] for version in "12")
    # Batch normalization statistics are recomputed on the new rows.
    np.testing.assert_allclose(after.score, before.score, atol=0.2 if name == "deepfm" else 1e-3)
    exact_terms = before.columns.difference(["score", "network"])
    pd.testing.assert_frame_equal(after[exact_terms], before[exact_terms], atol=1e-3)


def test_a_stored_version_with_a_truncated_vocabulary_is_rejected(stored_run, tmp_path):
    path = shutil.copytree(stored_run / "serving" / "1", tmp_path / "1") / "assets" / "vocabulary"
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[: len(lines) // 5]))
    with pytest.raises(fmzoo.InputError, match="is corrupt"):
        fmzoo.load(tmp_path)


def test_the_server_bounds_the_padding_of_a_stored_version(release):
    rows = pd.read_csv(release / "new.csv", dtype=str)
    row = dict.fromkeys(rows.columns[:10], "") | dict.fromkeys(["item", "price", "epoch"], 1.0)
    with serve(release / "fm") as ports:
        status, body = send_rest_request(ports, ":predict", {"instances": [row] * 5000 + [row | {"tags": "a;" * 999}]})
    assert status == 400
    assert "fewer rows" in body["error"]


def test_a_stored_runs_joins_and_version_numbers_carry_over(release, tmp_path):
    run_directory = shutil.copytree(release / "fm", tmp_path / "run")
    rows = pd.read_csv(release / "next.csv", dtype=str)
    rows[["row", "price"]].to_csv(side_path := tmp_path / "prices.csv", index=False)
    with (run_directory / "fmzoo.yaml").open("a") as file:
        yaml.safe_dump({"reading": {"join": [{"file": str(side_path), "columns": [], "key": []}]}}, file)
    config = resolve_run_context(rows.drop(columns="price"), {"label": "stars"}, run_directory / "serving" / "1").config
    assert (config.model.name, [side.file for side in config.reading.join]) == ("fm", [str(side_path)])
    (run_directory / "versions" / "7").mkdir()
    assert publishing.push_version({}, str(run_directory / "serving"), str(run_directory)).endswith("/8")


def test_a_stored_version_rejects_durations_which_it_read_in_another_unit(release):
    rows = pd.read_csv(release / "new.csv").assign(item=pd.Timedelta(seconds=3))
    with pytest.raises(fmzoo.InputError, match="'item' holds durations"):
        fmzoo.load(release / "fm").predict(rows)


def test_a_later_format_is_rejected(release, tmp_path):
    path = shutil.copytree(release / "fm" / "serving" / "1", tmp_path / "1") / "assets.extra" / "fmzoo.json"
    path.write_text(path.read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(fmzoo.InputError, match="written by a newer fmzoo"):
        fmzoo.load(tmp_path)


def test_the_serializers_store_every_setting():
    config = Config(data=FeatureSchema("y"))
    parts = [getattr(config, name) for name in SECTIONS]
    for part, stored in zip(parts, metadata.serialize_config(*parts).values(), strict=True):
        assert len(stored) == len(dataclasses.fields(part))


def test_a_stored_version_is_listed_and_can_be_restored(stored_run, tmp_path):
    shutil.copytree(stored_run, out := tmp_path / "run")
    shutil.copytree(out / "serving" / "1", out / "serving" / "2")
    assert fmzoo.rollback(out) == 3
    stored = yaml.safe_load((stored_run / "serving/1/assets.extra/history/verdict.json").read_text())["record"]
    versions = fmzoo.list_versions(out)
    assert [list(metrics.values()) for metrics in versions.metrics] == [[stored["value"]]] * 3
    assert (set(versions.model), set(versions.gate), versions.time.count()) == ({stored_run.name}, {"passed"}, 3)
    assert "3 (restores 1)" in describe_versions(versions)
