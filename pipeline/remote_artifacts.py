"""Lets TFX's launcher and StatisticsGen use artifacts on S3, which TensorFlow's file layer cannot open."""

import copy
from typing import Any

from tfx.components.statistics_gen import executor
from tfx.dsl.io.filesystem import Filesystem
from tfx.dsl.io.filesystem_registry import DEFAULT_FILESYSTEM_REGISTRY

from fmzoo.core import filesystem


class S3Filesystem(Filesystem):
    """The operations by which the launcher creates, verifies and deletes the directories of an execution."""

    SUPPORTED_SCHEMES = ("s3://", "minio://")

    exists = staticmethod(filesystem.exists)
    isdir = staticmethod(filesystem.is_directory)
    remove = rmtree = staticmethod(filesystem.delete_path)

    @staticmethod
    def makedirs(path: str) -> None:
        """Does nothing, since a bucket has no directories."""


def register_s3_filesystem() -> None:
    """Makes TFX prefer `S3Filesystem` to TensorFlow's file layer, whose priority is 10."""
    DEFAULT_FILESYSTEM_REGISTRY.register(S3Filesystem, priority=5)


class SampleStatisticsExecutor(executor.Executor):
    """StatisticsGen's executor, on local copies of its artifacts. Its Beam job must run on this machine."""

    def Do(self, input_dict: dict[str, list], output_dict: dict[str, list], exec_properties: dict[str, Any]) -> None:
        """Computes the statistics of each split."""
        [sample] = copy.deepcopy(input_dict["examples"])
        [statistics] = output_dict["statistics"]
        statistics_uri = statistics.uri
        with (
            filesystem.download_to_temporary_path(sample.uri) as input_directory,
            filesystem.upload_on_exit(statistics_uri) as output_directory,
        ):
            sample.uri, statistics.uri = str(input_directory), str(output_directory)
            super().Do(input_dict | {"examples": [sample]}, output_dict, exec_properties)
        statistics.uri = statistics_uri
