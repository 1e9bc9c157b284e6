import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from fmzoo.core import filesystem
from fmzoo.core.errors import InputError, StorageError
from fmzoo.core.object_stores import open_filesystem
from s3_support import SECRET_KEY, find_free_port

CONTENTS = {"a": b"1", "b[1]*/c d?.csv": b"22", "b[1]*/e/%20é#": b"", "b1/f": b"4444"}


@pytest.fixture(params=["", "file", "s3", "minio"])
def root(request, tmp_path):
    if request.param in ("", "file"):
        return f"{request.param}://{tmp_path}/root" if request.param else f"{tmp_path}/root"
    return request.getfixturevalue("bucket").replace("s3", request.param, 1) + "/root"


def test_every_store_behaves_as_a_directory_does(root, tmp_path):
    assert (filesystem.list_names(root), filesystem.list_files(root), filesystem.exists(root)) == ([], [], False)
    for name, content in CONTENTS.items():
        filesystem.write_file(content, root, name)
    filesystem.write_file("a sibling with the same prefix", f"{root}2/a")
    assert filesystem.list_names(f"{root}/") == ["a", "b1", "b[1]*"]
    assert filesystem.list_names(root, directories_only=True) == ["b1", "b[1]*"]
    assert [filesystem.is_directory(f"{root}/{name}") for name in ("a", "b", "b1")] == [False, False, True]
    assert filesystem.read_bytes(root, "b") is None

    filesystem.copy_files(root, f"{root}-copy")
    with filesystem.download_to_temporary_path(f"{root}-copy") as path:
        files = {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}
    assert files == CONTENTS

    state = filesystem.list_file_states(root)["a"]
    filesystem.write_file("2", root, "a")
    assert filesystem.list_file_states(root)["a"] != state
    for _ in range(2):
        filesystem.delete_path(f"{root}/b[1]*")
    assert filesystem.list_files(root) == ["a", "b1/f"]


def test_a_parent_after_a_symbolic_link_is_that_of_its_target(tmp_path):
    filesystem.write_file("content", str(tmp_path), "a/b/file")
    (tmp_path / "link").symlink_to(tmp_path / "a" / "b")
    assert filesystem.list_names(path := f"{tmp_path}/link/../b") == filesystem.list_files(path) == ["file"]


def test_directory_markers_are_not_files(bucket):
    with open_filesystem(bucket) as (store, name):
        for key in ("data/", "data/day=1/", "data/day=1/a"):
            store.call_s3("put_object", Bucket=name, Key=key)
    assert filesystem.list_files(f"{bucket}/data") == ["day=1/a"]
    assert filesystem.list_names(f"{bucket}/data") == ["day=1"]


def test_one_of_several_concurrent_creations_succeeds(bucket):
    with ThreadPoolExecutor(8) as executor:
        assert sum(executor.map(filesystem.create_object, [f"{bucket}/claim"] * 16)) == 1


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("hdfs://cluster/data", "the scheme hdfs:// is not supported"),
        ("s3a://bucket/data", "the scheme s3a:// is not supported"),
        ("https://user:secret@host/data", "the scheme https:// is not supported"),
        ("s3://key:secret@bucket/data", "without a host, a port or credentials"),
        ("s3://key:secret/with/slashes@bucket/data", "without a host, a port or credentials"),
        ("s3://bucket/data?X-Amz-Signature=secret", "without a host, a port or credentials"),
        ("s3://bucket/data?AWSAccessKeyId=key&Signature=secret", "without a host, a port or credentials"),
        ("s3://", "expected s3://BUCKET/PATH"),
        ("minio://bucket/data", "set AWS_ENDPOINT_URL"),
    ],
)
def test_an_invalid_uri_is_refused_without_repeating_its_secrets(uri, expected, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
    with pytest.raises(InputError, match=expected) as error:
        filesystem.exists(uri)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("function", [filesystem.exists, filesystem.list_names, filesystem.list_files])
def test_a_failure_is_never_taken_for_a_missing_file(function, bucket, monkeypatch, tmp_path):
    with open_filesystem(bucket) as (store, _):
        store.clear_instance_cache()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match=f"{bucket}/a: access is denied"):
        function(f"{bucket}/a")

    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(InputError, match="no credentials were found; set AWS_ACCESS_KEY_ID"):
        function(f"{bucket}/a")

    address = f"127.0.0.1:{find_free_port()}"
    variables = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "AWS_MAX_ATTEMPTS": "1"}
    for name, value in (variables | {"AWS_ENDPOINT_URL": f"http://user:{SECRET_KEY}@{address}"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StorageError, match=re.escape(f"{bucket}/a: a request to the store at {address}")) as error:
        function(f"{bucket}/a")
    assert SECRET_KEY not in str(error.value)


def test_missing_google_credentials_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    with pytest.raises(InputError, match="no credentials were found; set GOOGLE_APPLICATION_CREDENTIALS"):
        filesystem.exists("gs://bucket/a")
