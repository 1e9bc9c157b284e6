"""Runs from and to a real S3 server."""

from itertools import count

import numpy as np
import pandas as pd
import pytest

import fmzoo
from fmzoo.cli import main
from fmzoo.core import filesystem
from fmzoo.run_context import resolve_run_context
from fmzoo.serving import publishing
from fmzoo.tables import shards, sources
from pipeline_support import FAST_TRAIN_FLAGS, FAST_TRAIN_OPTIONS, TEMPLATE_FRAME
from s3_support import ACCESS_KEY, SECRET_KEY


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("option", ["data", "out", "join", "valid", "serving_folder"])
def test_an_unknown_scheme_or_a_missing_bucket_fails_before_training(option, fast_run_file, bucket, tmp_path):
    options = {"data": fast_run_file, "out": tmp_path / "run", "label": "click"}
    for uri, expected in [("hdfs://cluster/a", "scheme hdfs:// is not supported"), (f"{bucket}-2/a", "does not exist")]:
        with pytest.raises(fmzoo.InputError, match=expected):
            fmzoo.train(**options | {option: uri})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("option", ["out", "serving_folder", "pipeline_root"])
def test_an_output_inside_the_data_is_refused(option, tmp_path):
    with pytest.raises(fmzoo.InputError, match=f"all read as data; choose another {option}="):
        fmzoo.train("s3://shop/clicks/", label="click", **{"out": tmp_path} | {option: "minio://shop/clicks/run"})


def test_an_output_that_cannot_be_written_is_refused(fast_run_file, tmp_path):
    with pytest.raises(fmzoo.InputError, match="serving cannot be written"):
        fmzoo.train(fast_run_file, label="click", out=tmp_path, serving_folder=fast_run_file / "serving")
    for function in (fmzoo.compare, fmzoo.compile):
        for out, expected in [("s3://shop/run", "only `train` writes"), ("s3://key:secret@shop/run", "^expected s3")]:
            with pytest.raises(fmzoo.InputError, match=expected):
                function(fast_run_file, label="click", out=out)


@pytest.mark.slow
def test_an_outage_gives_one_error_and_the_rerun_succeeds(bucket, s3_server, fast_run, cache_home, monkeypatch, capfd):
    filesystem.write_file(TEMPLATE_FRAME.to_csv(index=False), data := f"{bucket}/clicks.csv")
    arguments = ["train", data, *FAST_TRAIN_FLAGS, "--out", out := f"{bucket}/run"]

    def train_with_outage(module, function_name, call_index):
        """Stops the server at one of the run's calls of that function."""

        function, calls = getattr(module, function_name), count()

        def call_function(*arguments):
            if next(calls) == call_index:
                s3_server.stop()
            return function(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(module, function_name, call_function)
            capfd.readouterr()
            try:
                assert main(arguments) == 1
            finally:
                s3_server.start()
        output = capfd.readouterr().err
        assert "Traceback" not in output
        [error] = (line for line in output.splitlines() if line.startswith("fmzoo: "))
        assert error.startswith(f"fmzoo: {bucket}/")
        assert error.endswith("check that it is up, and try again")

    train_with_outage(sources, "open_remote_file", 1)  # On a Beam worker.
    train_with_outage(publishing, "_claim_number", 0)
    run = fmzoo.train(data, out=out, **FAST_TRAIN_OPTIONS)
    assert run.seconds["Trainer"] is None  # The model from before the outage.
    assert run.saved_model == f"{out}/serving/1"
    expected = fmzoo.load(fast_run.out).predict(TEMPLATE_FRAME)
    np.testing.assert_allclose(fmzoo.load(run.out).predict(data), expected, atol=1e-5)
    assert all(map(filesystem.exists, [run.report, run.keras_file, f"{out}/fmzoo.yaml"]))

    publishing.push_version({run.saved_model: filesystem.list_files(run.saved_model)}, run.serving_directory)
    second_run = fmzoo.train(data, out=out, warm_start=True, keep_versions=1, config=f"{out}/fmzoo.yaml")
    assert "no worse than version 2" in second_run.verdict.checks[0].rule
    assert fmzoo.list_versions(out).index.tolist() == [2, 3]
    texts = [filesystem.read_bytes(out, name) for name in filesystem.list_files(out)]
    texts += [path.read_bytes() for path in cache_home.rglob("*") if path.is_file()]
    assert not any(key.encode() in text for key in (ACCESS_KEY, SECRET_KEY) for text in texts)


@pytest.mark.slow
def test_a_run_reads_a_remote_parquet_file_less_than_three_times(bucket, s3_server, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"item": rng.integers(50, size=20_000), "x": rng.random(20_000)})
    frame["click"] = (frame.x + frame.item % 2 > rng.random(20_000) * 2).astype(int)
    frame["unused"] = [rng.bytes(150).hex() for _ in range(20_000)]
    frame.to_parquet(path := tmp_path / "log.parquet", row_group_size=1000)
    filesystem.copy_file(str(path), data := f"{bucket}/log.parquet")
    filesystem.write_file("item,kind\n" + "".join(f"{i},k{i % 3}\n" for i in range(50)), items := f"{bucket}/items.csv")
    monkeypatch.setattr(shards, "SHARD_BYTES", path.stat().st_size // 12)
    options = {"join": items, "ignore": "unused", "serving_folder": f"{bucket}/models", **FAST_TRAIN_OPTIONS}
    uploaded_bytes = s3_server.count_transferred_bytes(bucket)
    run = fmzoo.train(data, out=tmp_path / "run", **options)
    ratio = (s3_server.count_transferred_bytes(bucket) - uploaded_bytes) / path.stat().st_size
    assert 2 < ratio < 3  # Once to infer the feature types, and once in ExampleGen.
    assert run.saved_model == f"{bucket}/models/1"
    assert fmzoo.list_versions(run.serving_directory).rows.tolist() == [20_000]

    previous_bytes = s3_server.count_transferred_bytes(bucket)
    assert resolve_run_context(data, FAST_TRAIN_OPTIONS, run.saved_model).config.reading.join  # It is inherited.
    assert (s3_server.count_transferred_bytes(bucket) - previous_bytes) / path.stat().st_size < 1.5
