import os
import posixpath
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from fmzoo.core import filesystem
from fmzoo.core.errors import InputError
from fmzoo.serving.publishing import prune_versions, push_version, validate_writable
from fmzoo.serving.versions import find_latest_version, list_versions
from support import run_python

FILES = ["assets.extra/history/push.json", "saved_model.pb", "weights"]
# Pushes, and dies once a given number of files have been copied.
KILL_SCRIPT = """
import itertools, os, signal, sys
from fmzoo.core import filesystem
from fmzoo.serving.publishing import push_version

def copy_file_and_kill_process(source, target, calls=itertools.count(1), copy_file=filesystem.copy_file):
    copy_file(source, target)
    if next(calls) == int(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)

filesystem.copy_file = copy_file_and_kill_process
push_version({sys.argv[1]: filesystem.list_files(sys.argv[1])}, sys.argv[2])
"""


@pytest.fixture(params=["local", "s3"])
def out(request, tmp_path):
    return str(tmp_path / "out") if request.param == "local" else request.getfixturevalue("bucket") + "/out"


@pytest.fixture
def export(tmp_path):
    (tmp_path / "export").mkdir()
    (tmp_path / "export" / "saved_model.pb").write_text("graph")
    (tmp_path / "export" / "weights").write_text("numbers")
    return {str(tmp_path / "export"): ["saved_model.pb", "weights"]}


def read_configured_version(serving):
    """Returns the directory that TF Serving would load, given the serving directory's model configuration file."""
    config = text_format.Parse(filesystem.read_bytes(serving, "models.config"), ModelServerConfig())
    [model] = config.model_config_list.config
    [number] = model.model_version_policy.specific.versions
    return f"{model.base_path}/{number}"


def test_pushes_at_the_same_moment_each_get_a_version(export, out):
    with ThreadPoolExecutor(4) as pool:
        pushed = list(pool.map(lambda _: push_version(export, f"{out}/serving"), range(8)))
    assert sorted(int(posixpath.basename(version)) for version in pushed) == list(range(1, 9))
    assert all(filesystem.list_files(version) == FILES for version in pushed)
    assert not any("pushing" in name for name in filesystem.list_names(f"{out}/serving"))
    assert "://" not in out or read_configured_version(f"{out}/serving") == f"{out}/serving/8"


def test_after_a_kill_during_a_push_to_a_bucket_the_configured_version_is_complete(export, bucket):
    push_version(export, serving := f"{bucket}/serving")
    # During the upload, during the copy within the store, and after the graph.
    for call_count, latest_number in [(1, 1), (3, 1), (5, 3)]:
        assert run_python("-c", KILL_SCRIPT, *export, serving, call_count).returncode == -signal.SIGKILL
        assert read_configured_version(serving) == f"{serving}/1"
        assert find_latest_version(serving) == f"{serving}/{latest_number}"
        assert filesystem.list_files(f"{serving}/{latest_number}") == FILES
    assert push_version(export, serving) == read_configured_version(serving) == f"{serving}/4"


def test_pruning_keeps_the_latest_complete_versions_and_no_number_is_reused(export, out):
    for number in range(1, 6):
        push_version(export, f"{out}/serving", out)
        filesystem.write_file("report", out, f"versions/{number}/report.html")
    for number in (2, 4):
        filesystem.delete_path(f"{out}/serving/{number}/saved_model.pb")
    prune_versions(f"{out}/serving", out, 2)
    assert list_versions(f"{out}/serving") == list_versions(f"{out}/versions") == [3, 4, 5]
    for directory in ("serving", "versions"):
        filesystem.delete_path(f"{out}/{directory}/5")
    assert push_version(export, f"{out}/serving", out) == f"{out}/serving/6"


def test_pruning_spares_a_links_target_and_another_serving_directorys_records(export, tmp_path):
    push_version(export, str(tmp_path / "serving"))
    filesystem.write_file("report", str(tmp_path), "versions/1/report.html")
    (other := tmp_path / "other").mkdir()
    (other / "1").symlink_to(tmp_path / "serving" / "1")
    assert filesystem.list_files(str(other)) == [f"1/{name}" for name in FILES]
    push_version(export, str(other))
    prune_versions(str(other), str(tmp_path), 1)
    assert (list_versions(other), list_versions(tmp_path / "versions")) == ([2], [1])
    assert filesystem.list_files(str(tmp_path / "serving" / "1")) == FILES


def test_a_push_deletes_a_killed_ones_files_and_not_a_running_ones(export, tmp_path, monkeypatch):
    (serving := tmp_path / "serving").joinpath(".fmzoo-pushing-killed").mkdir(parents=True)
    copy_files = filesystem.copy_files

    def copy_files_and_push(*arguments):
        copy_files(*arguments)
        monkeypatch.undo()
        push_version(export, str(serving))

    monkeypatch.setattr(filesystem, "copy_files", copy_files_and_push)
    assert filesystem.list_files(push_version(export, str(serving))) == FILES
    assert sorted(os.listdir(serving)) == ["1", "2"]


def test_a_missing_bucket_is_named(bucket):
    validate_writable(f"{bucket}/serving")
    assert filesystem.list_files(bucket) == []
    with pytest.raises(InputError, match=f"the bucket of {bucket}-2/serving does not exist"):
        validate_writable(f"{bucket}-2/serving")


def test_a_push_that_fails_midway_never_shows_a_version(export, tmp_path, monkeypatch):
    serving = tmp_path / "serving"
    push_version(export, str(serving))
    seen = []

    def copy_and_fail(source, target, names, copy=filesystem.copy_files):
        copy(source, target, names)
        seen.extend(list_versions(serving))
        raise OSError("disk full")

    monkeypatch.setattr(filesystem, "copy_files", copy_and_fail)
    with pytest.raises(OSError, match="disk full"):
        push_version(export, str(serving))
    assert seen == [1]
    assert [path.name for path in serving.iterdir()] == ["1"]
