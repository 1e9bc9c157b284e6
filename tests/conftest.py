"""Settings and fixtures for all tests. Imports no framework."""

import gc
import os
import uuid

import hypothesis
import pytest

from fmzoo.core.object_stores import open_filesystem
from fmzoo.garbage_collection import GC_THRESHOLDS
from s3_support import S3Server

gc.set_threshold(*GC_THRESHOLDS)  # As the command line does.
# Without credentials, the stores' clients would ask the cloud's metadata address for some.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not S3Server.program:
        pytest.skip("needs `minio`, from conda-forge's minio-server")
    server = S3Server(tmp_path_factory.mktemp("minio"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The `s3://` URI of a new bucket, whose server and credentials are in the environment."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    with open_filesystem(uri := f"s3://bucket-{uuid.uuid4().hex[:12]}") as (filesystem, name):
        filesystem.mkdir(name)
    return uri
