"""The Beam steps: the sizes of their elements, and their results on worker processes with a root in a bucket."""

import json
import shutil
from collections import defaultdict
from functools import partial

import apache_beam as beam
import numpy as np
import pandas as pd
import pytest
from apache_beam.runners.worker.bundle_processor import DataOutputOperation
from tfx.types import standard_artifacts

import fmzoo
from fmzoo.core import filesystem
from fmzoo.core.schema import FeatureSchema
from fmzoo.pipeline import cache, histories
from fmzoo.pipeline.components import ExampleGen, Transform
from fmzoo.pipeline.config import Config
from fmzoo.tables import holdout, shards
from fmzoo.tables.catalog import HISTORIES_FILE
from fmzoo.transform import bucket_analyzer, vocabulary_analyzer
from fmzoo.transform.graph import TransformGraph
from pipeline_support import read_split_frame

FILE_ROWS = 1000
KEYS = {"user": ("user",), "item": ("item",), "user_key": "user", "item_key": "item"}
FEATURES = {"user": "categorical", "item": "categorical", "price": "numeric", "taste": "vector"}
SCHEMA = FeatureSchema(
    "y", "binary", "1", "0", FEATURES, **KEYS, time="time", history=5, vocabulary=100, vector_lengths={"taste": 2}
)


def write_log(directory, file_count):
    """Returns the rows of `file_count` new files. The numbers of users and items grow with the files."""
    rng, row_count = np.random.default_rng(0), file_count * FILE_ROWS
    log = pd.DataFrame(
        {
            "user": [f"u{index:05}" for index in rng.integers(row_count // 10, size=row_count)],
            "item": [f"i{index:05}" for index in rng.integers(row_count // 5, size=row_count)],
            "price": rng.random(row_count),
            "taste": [f"{x}|{y}" for x, y in rng.normal([1e6, 0], [1, 2], (row_count, 2))],
            "time": rng.integers(1000, size=row_count),
            "y": rng.integers(2, size=row_count),
        }
    )
    for index in range(file_count):
        filesystem.write_file(log[index::file_count].to_parquet(index=False), directory, f"{index:02}.parquet")
    return log


def run_beam_steps(source, root, beam_args=()):
    """Runs ExampleGen and Transform, and returns the artifacts of the examples and of the graph."""
    examples, sample = standard_artifacts.Examples(), standard_artifacts.Examples()
    graph, config = standard_artifacts.TransformGraph(), Config(data=SCHEMA).model_dump_json()
    examples.uri, sample.uri, graph.uri = f"{root}/examples", f"{root}/sample", f"{root}/graph"
    sources, argv = json.dumps({"train": [source], "eval": []}), ["--runner=FnApiRunner", *beam_args]
    ExampleGen.test_call(examples, sample, config, sources, beam_pipeline=beam.Pipeline(argv=argv))
    Transform.test_call(examples, graph, config, beam_pipeline=beam.Pipeline(argv=argv))
    return examples, graph


@pytest.fixture
def small_shards(monkeypatch):
    """A shard for each file, and about as many partitions of the users."""
    monkeypatch.setattr(shards, "SHARD_BYTES", 100 * FILE_ROWS)
    monkeypatch.setattr(histories, "PARTITION_BYTES", 150 * FILE_ROWS)


@pytest.mark.usefixtures("small_shards")
def test_no_element_grows_with_the_input(tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MAX_ROWS", 200)
    monkeypatch.setattr(vocabulary_analyzer, "MAX_DISTINCT_TOKENS", 400)
    monkeypatch.setattr(bucket_analyzer, "SKETCH_RANK_ERROR", 0.2)
    monkeypatch.setattr(bucket_analyzer, "SKETCH_MAX_ROWS", 2**15)
    encode_element, max_sizes = DataOutputOperation.process, defaultdict(lambda: [0, 0])

    def measure_element(operation, element):
        """Every element that leaves a stage passes here, whether for a shuffle, a combiner or a side input."""
        sizes = max_sizes[operation.transform_id]
        sizes[run_index] = max(sizes[run_index], len(operation.windowed_coder_impl.encode(element)))
        encode_element(operation, element)

    monkeypatch.setattr(DataOutputOperation, "process", measure_element)
    for run_index, file_count in enumerate([2, 16]):
        write_log(source := f"{tmp_path}/log-{run_index}", file_count)
        run_beam_steps(source, f"{tmp_path}/root-{run_index}")
    assert max(small for small, _ in max_sizes.values()) > 16 * holdout.MAX_ROWS
    for step, (small, large) in max_sizes.items():
        # A quantile sketch gains a level whenever its input doubles, up to `SKETCH_MAX_ROWS`.
        assert large <= (2 if "BoundaryCombiner" in step else 1.1) * small, step


@pytest.mark.usefixtures("small_shards")
@pytest.mark.slow
def test_worker_processes_with_a_root_in_a_bucket_give_a_local_runs_results(bucket, tmp_path):
    log = write_log(source := f"{bucket}/log", 3)
    local_examples, _ = run_beam_steps(source, str(tmp_path))
    examples, graph = run_beam_steps(
        source, f"{bucket}/root", ["--direct_running_mode=multi_processing", "--direct_num_workers=2"]
    )
    assert [name for name in filesystem.list_files(f"{bucket}/root") if "/." in name] == []

    splits = [read_split_frame(examples, split, SCHEMA) for split in ("train", "eval")]
    for split, rows in zip(("train", "eval"), splits, strict=True):
        pd.testing.assert_frame_equal(rows, read_split_frame(local_examples, split, SCHEMA))
    rows, events = pd.concat(splits).merge(log[["price", "time"]]), log[log.y == 1].sort_values(["time", "item"])
    assert len(rows) == len(log)
    for row in rows[::20].itertuples():
        items = events.item[(events.user == row.user) & (events.time < row.time)]
        assert row.history == ("|".join(items[-SCHEMA.history :]) or "|")
    latest = filesystem.open_parquet_file(f"{examples.uri}/side_tables/{HISTORIES_FILE}").read().to_pandas()
    expected = events.groupby("user").tail(SCHEMA.history)[list(latest)]
    assert sorted(latest.to_numpy().tolist()) == sorted(expected.to_numpy().tolist())

    with filesystem.download_to_temporary_path(graph.uri) as directory:
        transform, local_transform = TransformGraph(directory, SCHEMA), TransformGraph(tmp_path / "graph", SCHEMA)
        assert transform.vocabulary_path.read_bytes() == local_transform.vocabulary_path.read_bytes()
        # The sketches merge in another order, so the boundaries differ within their error.
        np.testing.assert_allclose(transform.bucket_boundaries, local_transform.bucket_boundaries, atol=0.01)
        vectors = log.taste.str.split("|", expand=True).astype(float)
        np.testing.assert_allclose(transform.vector_moments["taste"], [vectors.mean(), vectors.std(ddof=0)], rtol=1e-9)


@pytest.mark.slow
def test_train_reuses_continues_and_deletes_the_artifacts_under_its_root(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "RETAINED_RUN_COUNT", 1)
    log, root = write_log(str(tmp_path / "log"), 3), f"{bucket}/root"
    filesystem.write_file("", root, "another-run", "file")
    options = {"label": "y", "user": "user", "item": "item", "time": "time", "history": 5, "vector": "taste"}
    train = partial(fmzoo.train, **options, model="fm", l2=0.001, epochs=2, refit=False, force=True)
    runs = [train(log[log.time < 500], out=tmp_path / "remote", pipeline_root=root) for _ in range(2)]
    assert [run.seconds["Transform"] is None for run in runs] == [False, True]

    shutil.copytree(tmp_path / "remote" / "serving", tmp_path / "local" / "serving")
    runs = [
        train(log[log.time >= 500], out=tmp_path / name, pipeline_root=pipeline_root, warm_start=True)
        for name, pipeline_root in {"remote": root, "local": None}.items()
    ]
    np.testing.assert_allclose(*(fmzoo.load(run.out).predict(log) for run in runs), atol=1e-5)
    assert filesystem.exists(f"{root}/another-run")
    [run_id] = set(filesystem.list_names(root)) - {"another-run"}
    assert filesystem.list_names(f"{root}/{run_id}") == ["ExampleGen", "Transform"]
