"""Which versions are served as the configuration and the storage change. A text file stands in for the SavedModel."""

import logging
import os
import re
import shutil
import weakref
from functools import partial

import fsspec
import pytest
import s3fs

from fmzoo.core import filesystem
from fmzoo.core.errors import InputError
from fmzoo.serving.server import serve, version_cache
from fmzoo.serving.server.model_config import build_model_config, read_model_configs
from fmzoo.serving.server.watcher import ModelWatcher
from serving_support import format_model_config, write_model_config
from support import ROOT


@pytest.fixture(autouse=True)
def loaded_versions(monkeypatch):
    """The number of each version that the server has tried to load, in order."""
    versions = []

    class TextModel:
        def __init__(self, directory, warm_up_signatures):
            self.version = int(directory.name) if directory.name.isdecimal() else 1
            self.content = (directory / "saved_model.pb").read_text()
            versions.append(self.version)
            if self.content == "corrupt":
                raise InputError(f"{directory} is corrupt")

    monkeypatch.setattr(version_cache, "ServedModel", TextModel)
    monkeypatch.setattr(version_cache.gc, "collect", lambda: None)  # It is slow, and `TextModel` has no cycles.
    return versions


def write_versions(directory, *versions, content="intact"):
    for version in versions:
        filesystem.write_file(content, str(directory), str(version), "saved_model.pb")


def watch_config(directory, *arguments, **labels):
    return ModelWatcher(partial(read_model_configs, write_model_config(directory, *arguments, **labels)))


def update_watcher(watcher, name="fmzoo"):
    """Polls twice, and returns the loaded versions and the labels."""
    watcher.update_models()
    watcher.update_models()
    return sorted(watcher.models[name].loaded), watcher.models[name].config.labels


def list_warnings(caplog):
    return [
        record.message for record in caplog.records if record.levelno == logging.WARNING and "watcher" in record.name
    ]


@pytest.mark.parametrize(
    ("policy", "expected_versions", "expected_failures"),
    [
        ("", [10], [11]),
        ("latest {}", [10], [11]),
        ("latest { num_versions: 2 }", [2, 10], [11]),
        ("all {}", [1, 2, 10], [11]),
        ("specific { versions: 2 versions: 1 }", [1, 2], []),
        ("specific { versions: [1, 7] }", [1], [7]),
    ],
)
def test_a_policy_selects_versions_and_each_is_loaded_once(
    tmp_path, loaded_versions, caplog, policy, expected_versions, expected_failures
):
    write_versions(tmp_path, 1, 2, 10)
    write_versions(tmp_path, 11, content="corrupt")
    watcher = watch_config(tmp_path, policy)
    assert update_watcher(watcher) == (expected_versions, {})
    assert list(watcher.models["fmzoo"].failures) == expected_failures
    assert len(list_warnings(caplog)) == len(expected_failures)
    assert len(loaded_versions) == len(set(loaded_versions))


def test_a_version_stays_loaded_exactly_as_long_as_it_has_a_label(tmp_path):
    write_versions(tmp_path, 1)
    watcher = watch_config(tmp_path, stable=1)
    first_version = weakref.ref(watcher.models["fmzoo"].loaded[1])
    write_versions(tmp_path, 2, 3)
    shutil.rmtree(tmp_path / "1")
    assert update_watcher(watcher) == ([1, 3], {"stable": 1})
    write_model_config(tmp_path, stable=2, canary=3)
    assert update_watcher(watcher) == ([2, 3], {"stable": 2, "canary": 3})
    assert first_version() is None


def test_the_manuals_configuration_is_served(tmp_path):
    [example] = re.findall(r"(?s)```protobuf\n(.*?)```", (ROOT / "docs" / "serving.md").read_text())
    (path := tmp_path / "models.config").write_text(example.replace("/srv/runs/demo/serving", str(tmp_path)))
    write_versions(tmp_path, 1, 2, 3)
    assert update_watcher(ModelWatcher(partial(read_model_configs, path))) == ([1, 2], {"stable": 1, "canary": 2})


def test_a_label_moves_only_once_its_version_has_loaded(tmp_path, loaded_versions, caplog):
    write_versions(tmp_path, 1, 2)
    watcher = watch_config(tmp_path, "specific { versions: 1 }", stable=1)
    write_model_config(tmp_path, "specific { versions: [2, 3] }", stable=2, canary=3)
    assert update_watcher(watcher) == ([1], {"stable": 1})
    [warning] = list_warnings(caplog)
    assert "the label 'canary' needs version 3" in warning
    write_versions(tmp_path, 3)
    assert update_watcher(watcher) == ([2, 3], {"stable": 2, "canary": 3})
    assert loaded_versions == [1, 2, 3]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:-5], "not a valid model configuration: "),
        (lambda text: "", "at least one config"),
        (lambda text: b"\xff", "can't decode"),
        (lambda text: text.replace("base_path", "path"), 'no field named "path"'),
        (lambda text: text.replace('"/', '"'), "absolute path"),
        (lambda text: text.replace('"/', '"/absent/'), "holds no version"),
        (lambda text: text.replace('"/', '"ftp://'), "scheme ftp://"),
        (lambda text: text.replace('"fmzoo"', '""'), "needs a name"),
        (lambda text: text.replace('"tensorflow"', '""'), "model_platform"),
        (lambda text: text.replace("latest {}", "specific { versions: 2 }"), "each one that has a label"),
        (lambda text: text.replace("value: 1", "value: 9"), "needs version 9"),
        (lambda text: text[:-1] + text.partition("{")[2], "each name only once"),
    ],
)
def test_an_invalid_edit_is_logged_once_and_the_last_configuration_still_applies(tmp_path, caplog, edit, message):
    write_versions(tmp_path, 1)
    watcher, path = watch_config(tmp_path, "latest {}", stable=1), tmp_path / "models.config"
    filesystem.write_file(edit(path.read_text()), str(path))
    write_versions(tmp_path, 2)
    assert update_watcher(watcher) == ([1, 2], {"stable": 1})
    [warning] = list_warnings(caplog)
    assert message in warning
    with pytest.raises(InputError, match=message), serve(model_config_file=path):
        pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({}, "either"), ({"model": "a", "model_config_file": "b"}, "either"), ({"model_config_file": "b"}, "b does not")],
)
def test_serve_needs_one_source_of_models(arguments, message):
    with pytest.raises(InputError, match=message), serve(**arguments):
        pass


def test_a_model_whose_directory_is_gone_keeps_serving_and_does_not_block_another(tmp_path):
    for name in "ab":
        write_versions(tmp_path / name, 1)
    path = tmp_path / "models.config"
    path.write_text(f"model_config_list {{ {' '.join(format_model_config(name, tmp_path / name) for name in 'ab')} }}")
    watcher = ModelWatcher(partial(read_model_configs, path))
    shutil.rmtree(tmp_path / "a")
    write_versions(tmp_path / "b", 2)
    assert [update_watcher(watcher, name)[0] for name in "ab"] == [[1], [2]]
    shutil.copy(write_model_config(tmp_path / "b"), path)
    watcher.update_models()
    assert list(watcher.models) == ["fmzoo"]


def test_a_changed_version_is_loaded_again_and_removing_the_latest_rolls_back(tmp_path):
    write_versions(tmp_path, 1)
    write_versions(tmp_path, 2, content="corrupt")
    watcher = ModelWatcher(lambda: [build_model_config("fmzoo", tmp_path)])
    assert watcher.models["fmzoo"].failures == {2: f"{tmp_path}/2 is corrupt"}
    for content, expected_content in [("repaired", "repaired"), ("other", "other"), ("corrupt", "other")]:
        write_versions(tmp_path, 2, content=content)
        assert update_watcher(watcher)[0] == [2]
        assert watcher.models["fmzoo"].loaded[2].content == expected_content
        assert not watcher.models["fmzoo"].failures
    shutil.rmtree(tmp_path / "2")
    assert update_watcher(watcher)[0] == [1]


@pytest.mark.parametrize(("name", "expected_version"), [("2", 2), ("export", 1)])
def test_the_directory_of_a_version_serves_that_version_alone(tmp_path, name, expected_version):
    write_versions(tmp_path, name, 3)
    config = build_model_config("fmzoo", tmp_path / name)
    assert update_watcher(ModelWatcher(lambda: [config]))[0] == [expected_version]


def test_a_version_and_its_files_may_be_symbolic_links(tmp_path):
    write_versions(tmp_path, "original")
    shutil.copytree(tmp_path / "original", tmp_path / "1", copy_function=os.symlink)
    (tmp_path / "2").symlink_to(tmp_path / "original")
    assert update_watcher(watch_config(tmp_path, "all {}"))[0] == [1, 2]


def test_a_bucket_is_polled_without_listing_loaded_versions_and_its_outage_is_logged_once(
    bucket, s3_server, monkeypatch, caplog, loaded_versions
):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"retries": {"total_max_attempts": 1}}})
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    write_versions(bucket, 1)
    watcher = watch_config(bucket, stable=1)
    filesystem.write_file("", bucket, "2", "variables", "variables.index")  # A push that has not finished.
    assert update_watcher(watcher)[0] == [1]
    write_versions(bucket, 2, content="corrupt")
    assert update_watcher(watcher)[0] == [1]
    assert watcher.models["fmzoo"].failures == {2: f"{bucket}/2 is corrupt"}

    write_versions(bucket, 3)
    assert update_watcher(watcher)[0] == [1, 3]
    with monkeypatch.context() as patch:
        patch.delattr(filesystem, "list_file_states")
        assert update_watcher(watcher)[0] == [1, 3]

    caplog.clear()
    s3_server.stop()
    try:
        assert update_watcher(watcher) == ([1, 3], {"stable": 1})
    finally:
        s3_server.start()
    assert len(list_warnings(caplog)) == 1
    write_model_config(bucket, stable=3)
    assert update_watcher(watcher) == ([3], {"stable": 3})
    assert loaded_versions == [1, 2, 3]
    assert not watcher.warnings
