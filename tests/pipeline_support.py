"""Runs ExampleGen alone, and reads its splits. For integration tests, since it imports TFX."""

import json

import apache_beam as beam
import pyarrow as pa
from tfx.types import standard_artifacts

from fmzoo.pipeline.components import ExampleGen
from fmzoo.pipeline.config import Config
from fmzoo.pipeline.examples import read_split
from fmzoo.tables.sources import open_table
from fmzoo.tables.split_hash import SPLIT_HASH, read_batches_with_split_hash
from fmzoo.transform.ops import hash_strings
from support import make_click_frame

FAST_TRAIN_OPTIONS = {"label": "click", "model": "fm", "l2": 0.001, "epochs": 4, "refit": False}
FAST_TRAIN_FLAGS = ["--label=click", "--model=fm", "--l2=0.001", "--epochs=4", "--no-refit"]
TEMPLATE_FRAME = make_click_frame().rename(columns={"code": "{{$.inputs}}"})  # Kubeflow must not expand the name.


def run_example_gen(directory, schema, train, valid=()):
    examples, sample = standard_artifacts.Examples(), standard_artifacts.Examples()
    examples.uri, sample.uri = str(directory / "examples"), str(directory / "sample")
    sources = json.dumps({"train": list(map(str, train)), "eval": list(map(str, valid))})
    ExampleGen.test_call(
        examples, sample, Config(data=schema).model_dump_json(), sources, beam_pipeline=beam.Pipeline("FnApiRunner")
    )
    return examples, sample


def read_split_frame(examples, split, schema):
    return pa.Table.from_batches(read_split(examples, split, schema)).to_pandas()


def select_held_out_rows(frame, schema):
    """The rows of a small table that a run validates on."""
    split_hashes = pa.Table.from_batches(read_batches_with_split_hash([open_table(frame)], schema, hash_strings))[
        SPLIT_HASH
    ].to_numpy()
    return frame[split_hashes < 0.1]
