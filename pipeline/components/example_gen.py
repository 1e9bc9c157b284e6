"""ExampleGen: a Beam job that converts the user's files to typed, split Parquet, and samples it for StatisticsGen.

Each input shard is read once. Its rows go to the training split, except for a bounded number of holdout candidates.
Once the shards' summaries are merged, each candidate is assigned to a split. No row is ever a Beam element.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import apache_beam as beam
import pyarrow as pa
from tfx.components.util import examples_utils
from tfx.dsl.component.experimental.annotations import BeamComponentParameter, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.proto import example_gen_pb2
from tfx.types import artifact_utils
from tfx.types.standard_artifacts import Examples

from fmzoo.core import filesystem
from fmzoo.core.errors import InputError, format_option
from fmzoo.core.schema import HISTORY_COLUMN, FeatureSchema
from fmzoo.core.tasks import get_task
from fmzoo.pipeline.config import Config
from fmzoo.pipeline.examples import (
    EVAL,
    IS_HELD_OUT,
    SIDE_TABLE_WARNINGS,
    SIDE_TABLES_DIRECTORY,
    TRAIN,
    get_split_uri,
    open_parquet_writer,
    read_file_batches,
)
from fmzoo.pipeline.histories import write_histories
from fmzoo.pipeline.validation_overlap import remove_training_copies
from fmzoo.serving.versions import find_latest_version
from fmzoo.tables import holdout
from fmzoo.tables.batching import combine_batches, update_columns
from fmzoo.tables.casts import GROUP_COLUMN
from fmzoo.tables.holdout import BottomKSampler, CandidateSummary, HoldoutRule, build_sort_keys
from fmzoo.tables.reader import prefetch_items
from fmzoo.tables.shards import build_shards
from fmzoo.tables.sources import FileSlice, TableReader
from fmzoo.tables.split_hash import IS_COPY, NEGATED_TIMESTAMP, ROW_HASH, SPLIT_HASH, read_batches_with_split_hash
from fmzoo.tables.stored_side_tables import write_side_tables
from fmzoo.transform.ops import hash_strings

SAMPLE_ROWS = {TRAIN: 30_000, EVAL: 10_000}
SAMPLE_HASH = "__fmzoo_draw__"


class InputShard(NamedTuple):
    """What one worker reads: several small files, one large file, or some row groups of a large Parquet file."""

    name: str
    split: str
    file_slices: list[FileSlice]
    fraction: float  # Of its split's bytes.


@component(use_beam=True)
def ExampleGen(
    examples: OutputArtifact[Examples],
    sample: OutputArtifact[Examples],
    config: Parameter[str],
    sources: Parameter[str],
    stamp: Parameter[str] = "",
    warm_start_from: Parameter[str] = "",
    beam_pipeline: BeamComponentParameter[beam.Pipeline] = None,
) -> None:
    """Reads, joins, validates and splits the input files, and builds any histories.

    Args:
        examples: It gets the splits `train` and `eval`, the side tables and the users' latest histories.
        sample: It gets a uniform sample of about `SAMPLE_ROWS` of each split.
        config: A `Config` as JSON, with the sections `data` and `reading`.
        sources: JSON with the files and directories of each split. If `eval` has none, its rows are held out.
        stamp: A cache key. A new value makes TFX run the component again.
        warm_start_from: A serving directory, whose latest version's stored histories are extended.
        beam_pipeline: TFX supplies it.

    Raises:
        InputError: If a value is invalid, a split is empty, or nearly all validation rows duplicate training rows.
    """
    for artifact in (examples, sample):
        artifact.split_names = artifact_utils.encode_split_names([TRAIN, EVAL])
        examples_utils.set_payload_format(artifact, example_gen_pb2.FORMAT_PARQUET)
    paths_by_split = json.loads(sources)
    ingestion = Ingestion(
        Config.model_validate_json(config),
        split_directories={split: get_split_uri(examples, split) for split in (TRAIN, EVAL)},
        sample_directories={split: get_split_uri(sample, split) for split in (TRAIN, EVAL)},
        candidates_directory=f"{examples.uri}/.undecided",
        needs_holdout=not paths_by_split[EVAL],
    )
    with beam_pipeline as pipeline:
        shards = [shard for split, paths in paths_by_split.items() for shard in build_input_shards(split, paths)]
        (
            pipeline
            | beam.Create(shards, reshuffle=False)
            | "DistributeShards" >> beam.Reshuffle()
            | beam.FlatMap(ingestion.convert_shard)
            | beam.CombineGlobally(holdout.merge_summaries).without_defaults()
            | beam.FlatMap(ingestion.assign_splits)
            | "DistributeAssignments" >> beam.Reshuffle()
            | beam.MapTuple(ingestion.write_candidates)
        )
    filesystem.delete_path(ingestion.candidates_directory)
    source_names = {split: ", ".join(paths_by_split[split] or paths_by_split[TRAIN]) for split in (TRAIN, EVAL)}
    for split, directory in ingestion.split_directories.items():
        if not filesystem.list_files(directory):
            raise InputError(f"{source_names[split]}: no rows are left for the {split} split")
    examples.set_int_custom_property(IS_HELD_OUT, int(ingestion.needs_holdout))
    if ingestion.config.reading.join:
        warnings = ingestion.write_side_tables(shards[0], f"{examples.uri}/{SIDE_TABLES_DIRECTORY}")
        examples.set_string_custom_property(SIDE_TABLE_WARNINGS, json.dumps(warnings))
    schema = ingestion.config.data
    # Retrieval's metrics leave out seen items themselves.
    if schema.has_labels and not ingestion.needs_holdout:
        hint = f"give {format_option('valid')} rows that training does not have, or leave it out"
        remove_training_copies(examples, schema, source_names[EVAL], hint)
    elif schema.has_labels and ingestion.is_time_split:
        hint = "if the files are cumulative snapshots, train on the newest alone"
        remove_training_copies(examples, schema, source_names[TRAIN], hint)
    if schema.history:
        version = find_latest_version(warm_start_from) if warm_start_from else None
        write_histories(beam.Pipeline(beam_pipeline.runner, beam_pipeline.options), examples, schema, version)


def build_input_shards(split: str, sources: Sequence[str]) -> list[InputShard]:
    """Returns the shards of `sources` for `split`, in order."""
    shards = build_shards(sources)
    total_size = sum(shard.size for shard in shards)
    return [
        InputShard(f"part-{index:05}", split, shard.file_slices, shard.size / total_size)
        for index, shard in enumerate(shards)
    ]


@dataclass(frozen=True)
class Ingestion:
    """The three stages of the Beam job, with their shared settings.

    Attributes:
        config: Its sections `data` and `reading` are used.
        split_directories: Where each split's rows are written.
        sample_directories: Where each split's sample is written.
        candidates_directory: Where the holdout candidates are stored until they are assigned to a split.
        needs_holdout: Whether the validation rows have to be held out of the training files.
    """

    config: Config
    split_directories: Mapping[str, str]
    sample_directories: Mapping[str, str]
    candidates_directory: str
    needs_holdout: bool

    @property
    def is_time_split(self) -> bool:
        """Whether the latest rows are held out, and not those with the lowest split hashes."""
        return self.needs_holdout and self.config.data.time is not None

    @property
    def key_column(self) -> str:
        """The column whose lowest values are held out."""
        return NEGATED_TIMESTAMP if self.is_time_split else SPLIT_HASH

    def convert_shard(self, shard: InputShard) -> Iterator[CandidateSummary]:
        """Writes the rows of `shard` to its split, except the holdout candidates, which it stores and summarizes."""
        schema, batch_sizes = self.config.data, []
        binary_labels = [
            label_schema.label for label_schema in schema.label_schemas if get_task(label_schema.task).is_binary
        ]
        candidates = BottomKSampler(self.key_column, holdout.MAX_ROWS, binary_labels)
        sample = _StatisticsSample(shard.split, shard.fraction, schema)

        def read_assigned_batches() -> Iterator[pa.RecordBatch]:
            tables = TableReader(self.config.reading).open_slices(shard.file_slices)
            has_times = bool(schema.time and (shard.split == TRAIN or schema.history))
            for batch in read_batches_with_split_hash(tables, schema, hash_strings, is_time_split=has_times):
                batch_sizes.append(len(batch))
                yield from map(sample.add_batch, candidates.add_batch(batch) if self.needs_holdout else [batch])

        with open_parquet_writer(self.split_directories[shard.split], shard.name) as write_batch:
            for batch in prefetch_items(read_assigned_batches()):
                write_batch(batch)
        sample.write_file(self.sample_directories[shard.split], shard.name)
        if sum(map(len, candidates.batches)):
            with open_parquet_writer(self.candidates_directory, shard.name) as write_batch:
                write_batch(batch := combine_batches(candidates.batches))
            keys, classes = build_sort_keys(batch, self.key_column), candidates.get_classes(batch)
            yield holdout.summarize_candidates(keys, classes, sum(batch_sizes))

    def assign_splits(self, summary: CandidateSummary) -> Iterator[tuple[str, HoldoutRule, int]]:
        """Yields the arguments of `write_candidates` for each shard that has candidates. `summary` covers them all."""
        rule = holdout.build_holdout_rule(summary, is_time_split=self.is_time_split)
        for file_name in filesystem.list_files(self.candidates_directory):
            yield file_name.removesuffix(".parquet"), rule, summary.row_count

    def write_candidates(self, shard_name: str, rule: HoldoutRule, total_row_count: int) -> None:
        """Writes each stored candidate of a shard to the split that `rule` gives it."""
        candidates = combine_batches(list(read_file_batches(f"{self.candidates_directory}/{shard_name}.parquet")))
        is_held_out = rule.mark_validation_rows(build_sort_keys(candidates, self.key_column))
        name = f"{shard_name}-holdout"
        for split, mask in {TRAIN: ~is_held_out, EVAL: is_held_out}.items():
            sample = _StatisticsSample(split, len(candidates) / total_row_count, self.config.data)
            with open_parquet_writer(self.split_directories[split], name) as write_batch:
                write_batch(sample.add_batch(candidates.filter(mask)))
            sample.write_file(self.sample_directories[split], name)

    def write_side_tables(self, shard: InputShard, uri: str) -> list[str]:
        """Writes the side tables, with the keys that join them to `shard`, to `uri`. Returns the warnings."""
        reader, file_slice = TableReader(self.config.reading), shard.file_slices[0]
        reader.open_slices([file_slice._replace(rows=range(1))])  # Only its column names matter.
        with filesystem.upload_on_exit(uri) as directory:
            return list(write_side_tables(reader.list_joins(), self.config.data, directory))


class _StatisticsSample:
    """A uniform bottom-k sample of one shard's rows, whose size is `fraction` of the split's `SAMPLE_ROWS`."""

    def __init__(self, split: str, fraction: float, schema: FeatureSchema) -> None:
        self.has_built_history = bool(schema.history)
        self.sampler = BottomKSampler(SAMPLE_HASH, math.ceil(SAMPLE_ROWS[split] * fraction))

    def add_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Samples from `batch`, and returns it."""
        # The split hash's low bits are uniform too, and are independent of the split.
        sample_hashes = batch[SPLIT_HASH].to_numpy() * 2**20 % 1
        hashed_batch = update_columns(batch, {SAMPLE_HASH: pa.array(sample_hashes)})
        for _ in self.sampler.add_batch(hashed_batch.filter(sample_hashes <= self.sampler.threshold)):
            pass  # It is a generator of the rejected rows.
        return batch

    def write_file(self, directory: str, name: str) -> None:
        """Writes the sample, without the internal columns, to `directory/name.parquet`."""
        if self.sampler.batches:
            self.sampler.trim_rows()
        internal_columns = [SPLIT_HASH, ROW_HASH, IS_COPY, NEGATED_TIMESTAMP, SAMPLE_HASH, GROUP_COLUMN]
        internal_columns += [HISTORY_COLUMN] * self.has_built_history  # It has no values yet.
        with open_parquet_writer(directory, name) as write_batch:
            if self.sampler.batches:
                write_batch(update_columns(combine_batches(self.sampler.batches), dict.fromkeys(internal_columns)))
