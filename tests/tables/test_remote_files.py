import duckdb
import numpy as np
import pandas as pd
import pytest

from fmzoo.core import filesystem
from fmzoo.core.config import ReadingConfig, SideTable
from fmzoo.core.errors import InputError
from fmzoo.tables import shards
from fmzoo.tables.sources import TableReader, open_table
from fmzoo.tables.table import connect_database

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"id": np.arange(100_000), "x": RNG.random(100_000), "kind": RNG.choice(["a", "b"], 100_000)})


def read_rows(table):
    with connect_database([table]) as database:
        return database.sql(f"FROM {table.relation_sql}").fetchall()


@pytest.fixture
def read_sizes(monkeypatch):
    """The size of each read of a remote file."""
    sizes, read = [], filesystem._RemoteFile.read
    monkeypatch.setattr(filesystem._RemoteFile, "read", lambda *a: sizes.append(len(data := read(*a))) or data)
    return sizes


@pytest.mark.parametrize("writer", ["pyarrow", "duckdb", "shadowed row number"])
def test_the_shards_of_a_remote_parquet_file_have_its_rows(writer, bucket, tmp_path, monkeypatch, read_sizes):
    path, frame = tmp_path / "log.parquet", FRAME.rename(columns={"id": "file_row_number"} if " " in writer else {})
    if writer == "duckdb":
        duckdb.from_df(frame).write_parquet(str(path), row_group_size=6144)
    else:
        frame.to_parquet(path, row_group_size=5000)
    filesystem.copy_file(str(path), f"{bucket}/log.parquet")
    monkeypatch.setattr(shards, "SHARD_BYTES", path.stat().st_size // 5)
    parts = shards.build_shards([f"{bucket}/log.parquet"])
    assert len(parts) >= 4
    rows = [
        row for shard in parts for table in TableReader().open_slices(shard.file_slices) for row in read_rows(table)
    ]
    assert rows == read_rows(open_table(path))
    assert " " in writer or sum(read_sizes) < 1.4 * path.stat().st_size  # Each shard reads 64 KiB for the footer.


def test_a_remote_directory_and_side_table_read_as_local_ones_do(bucket, tmp_path):
    files = {"log/day=1/a.csv": "id\n1\n", "log/day=2/a.csv": "id\n2\n", "log/_SUCCESS": "x", "log/empty.csv": ""}
    for root in (bucket, str(tmp_path)):
        for name, content in (files | {"items.csv": "id,kind\n1,a\n2,b\n"}).items():
            filesystem.write_file(content, root, name)
        reader = TableReader(ReadingConfig(join=(SideTable(f"{root}/items.csv"),)))
        assert read_rows(reader.open_concatenated(f"{root}/log/")) == [("1", "1", "a"), ("2", "2", "b")]


@pytest.mark.parametrize(
    ("content", "expected"),
    [(None, " does not exist"), (b"", " is empty"), (b"a,b\n1,2\n1,2,3\n", ", line 3"), (b"PK\x03\x04" * 9, " is ")],
)
def test_an_error_names_the_uri(content, expected, bucket):
    if content is not None:
        filesystem.write_file(content, bucket, "log.csv")
    with pytest.raises(InputError, match=f"^{bucket}/log.csv{expected}"):
        read_rows(open_table(f"{bucket}/log.csv"))


def test_a_sample_of_large_remote_data_spans_it_and_is_bounded(bucket, tmp_path, monkeypatch):
    FRAME.to_parquet(tmp_path / "log.parquet", row_group_size=5000)
    filesystem.copy_file(str(tmp_path / "log.parquet"), uri := f"{bucket}/log.parquet")
    assert shards.sample_remote_sources([uri]) == ([uri], 1)
    monkeypatch.setattr(shards, "SHARD_BYTES", 1000)
    monkeypatch.setattr(shards, "MAX_SAMPLED_SHARDS", 4)
    sources, fraction = shards.sample_remote_sources([uri])
    ids = [int(row[0]) for row in read_rows(open_table(sources))]
    assert (fraction, len(ids), ids[0], ids[-1]) == (pytest.approx(0.2), 20_000, 0, 99_999)
