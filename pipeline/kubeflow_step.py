"""The entry point of each container, which adapts Kubeflow's invocation to TFX's executor.

Kubeflow's launcher downloads each input artifact to a local path before the step, and uploads each output from one
after it. Vertex AI has no launcher, and its steps open the URIs.
"""

import json
import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fmzoo.core.errors import use_flag_names
from fmzoo.core.object_stores import MINIO_ENDPOINT_VARIABLE
from fmzoo.pipeline.beam_options import has_remote_workers
from fmzoo.serving.publishing import validate_writable

EXECUTOR_MODULE = "tfx.orchestration.kubeflow.v2.container.kubeflow_v2_run_executor"
INVOCATION_FLAG, INPUTS_SPEC_FLAG = "--json_serialized_invocation_args", "--json_serialized_inputs_spec_args"
SERVING_DIRECTORY_VARIABLE = "FMZOO_SERVING_DIRECTORY"  # Set for the first step, which checks that it can write there.
# As in the launcher: its directory for each scheme, and the address of Kubeflow's own store.
LAUNCHER_DIRECTORIES = {"gs": "gcs", "minio": "minio", "s3": "s3"}
KUBEFLOW_STORE_URL = "http://seaweedfs.kubeflow:9000"

Json = dict[str, Any]


def run_step(arguments: list[str]) -> None:
    """Runs the component that the command-line `arguments` of TFX's executor describe."""
    invocation_index = arguments.index(INVOCATION_FLAG) + 1
    invocation = json.loads(arguments[invocation_index])
    inputs_spec = json.loads(arguments[arguments.index(INPUTS_SPEC_FLAG) + 1])
    for name, artifact in _iterate_artifacts(invocation.get("inputs", {})):
        artifact["type"] = inputs_spec["artifacts"][name]["artifactType"]  # TFX needs it, and Kubeflow omits it.
    has_launcher = "KFP_POD_NAME" in os.environ
    if has_launcher:
        os.environ.setdefault(MINIO_ENDPOINT_VARIABLE, KUBEFLOW_STORE_URL)
        # Remote workers cannot see this disk. They write to the URIs, and the launcher then finds nothing to upload.
        _use_launcher_paths(invocation, keep_uris=has_remote_workers(arguments))
    if serving_directory := os.environ.get(SERVING_DIRECTORY_VARIABLE):
        validate_writable(serving_directory)
    sys.argv[:] = [*arguments[:invocation_index], json.dumps(invocation), *arguments[invocation_index + 1 :]]
    try:
        runpy.run_module(EXECUTOR_MODULE, run_name="__main__")
    except SystemExit as exit_request:  # Abseil raises it after a success too.
        if exit_request.code:
            raise
    if has_launcher:
        _remove_reported_uris(Path(invocation["outputs"]["outputFile"]))


def _use_launcher_paths(invocation: Json, *, keep_uris: bool) -> None:
    """Replaces each artifact's URI with its local path, and creates that: the launcher fails on a missing output."""
    invocation["outputs"]["artifacts"].pop("executor-logs", None)  # The launcher's own file.
    for section in ("inputs", "outputs"):
        for _, artifact in _iterate_artifacts(invocation.get(section, {})):
            scheme, _, key = artifact["uri"].partition("://")
            if scheme in LAUNCHER_DIRECTORIES:
                path = Path(os.environ.get("ARTIFACT_LOCAL_PATH") or "/", LAUNCHER_DIRECTORIES[scheme], key)
                path.mkdir(parents=True, exist_ok=True)
                artifact["uri"] = artifact["uri"] if keep_uris else str(path)


def _remove_reported_uris(output_file: Path) -> None:
    """Removes the local paths from the executor's output, so that the launcher keeps its own URIs."""
    output = json.loads(output_file.read_bytes())
    for _, artifact in _iterate_artifacts(output):
        del artifact["uri"]
    output_file.write_text(json.dumps(output), encoding="utf-8")


def _iterate_artifacts(section: Json) -> Iterator[tuple[str, Json]]:
    """Yields each artifact of an invocation's inputs or outputs, with its channel's name."""
    for name, channel in section.get("artifacts", {}).items():
        yield from ((name, artifact) for artifact in channel.get("artifacts", []))


if __name__ == "__main__":
    if "gs://" not in "".join([*sys.argv, os.environ.get(SERVING_DIRECTORY_VARIABLE, "")]):
        os.environ.setdefault("NO_GCE_CHECK", "true")  # Otherwise Google's client probes for a cloud machine.
    with use_flag_names():
        run_step(sys.argv)
