"""Runs a compiled pipeline as Kubeflow Pipelines or Vertex AI would, one container after another.

It follows `backend/src/v2` of Kubeflow Pipelines 2.18 and its successor: `driver/` for the root, the parameters, the
cache and the secrets, `component/launcher_v2.go` for a step, and `objectstore/` for the transfers, which use botocore.
"""

import json
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from graphlib import TopologicalSorter
from pathlib import Path

import botocore.session
import yaml
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

DEFAULT_ROOT = "minio://mlpipeline/v2/artifacts"
LOCAL_DIRECTORIES = {"gs": "gcs", "minio": "minio", "s3": "s3"}
# Each step is forked from a process that has only imported these, which takes longer than most steps do.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["fmzoo.pipeline.factory", "fmzoo.analysis.reports.training_report"])


class ClusterRunner(FnApiRunner):
    """Its name tells fmzoo that its workers may be on other machines."""


class StepError(Exception):
    pass


def run_module(command, environment, directory):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    tempfile.tempdir, sys.argv = None, command[2:]
    with open("log", "w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    runpy.run_module(command[2], run_name="__main__")


class Orchestrator:
    """What both have in common. `cache` is on for every task, as whoever starts a run can request."""

    def __init__(self, path, environment, unforked_steps=()):
        self.spec, *self.platforms = yaml.safe_load_all(Path(path).read_text())
        self.environment, self.unforked_steps = environment, unforked_steps
        self.cache, self.logs = {}, []

    def run_pipeline(self, root=None):
        """Returns each task's output artifacts. The UI offers the file's `defaultPipelineRoot` as the root."""
        run_id, tasks, outputs = str(uuid.uuid4()), self.spec["root"]["dag"]["tasks"], {}
        root = root or self.spec.get("defaultPipelineRoot", DEFAULT_ROOT)
        if not re.match(r"[a-z][a-z0-9]+:///?[^/?]+", root):
            raise StepError(f"unrecognized pipeline root format: {root}")
        for name in TopologicalSorter({n: task.get("dependentTasks", []) for n, task in tasks.items()}).static_order():
            parameters, channels = (tasks[name]["inputs"].get(key, {}) for key in ("parameters", "artifacts"))
            constants = {key: entry["runtimeValue"]["constant"] for key, entry in parameters.items()}
            producers = {key: entry["taskOutputArtifact"] for key, entry in channels.items()}
            inputs = {
                "parameterValues": {k: run_id if v == "{{$.pipeline_job_uuid}}" else v for k, v in constants.items()},
                "artifacts": {
                    key: {"artifacts": [outputs[producer["producerTask"]][producer["outputArtifactKey"]]]}
                    for key, producer in producers.items()
                },
            }
            if (fingerprint := json.dumps([name, inputs])) not in self.cache:
                with tempfile.TemporaryDirectory() as directory:
                    task_root = f"{root}/{self.spec['pipelineInfo']['name']}/{run_id}/{name}/{uuid.uuid4()}"
                    self.cache[fingerprint] = self.run_task(name, inputs, task_root, Path(directory))
            outputs[name] = self.cache[fingerprint]
        return outputs

    def get_component(self, name):
        return self.spec["components"][self.spec["root"]["dag"]["tasks"][name]["componentRef"]["name"]]

    def provision_outputs(self, name, task_root):
        return {
            key: {"name": key, "type": definition["artifactType"], "uri": f"{task_root}/{key}"}
            for key, definition in self.get_component(name)["outputDefinitions"]["artifacts"].items()
        }

    def run_container(self, name, inputs, outputs, output_file, directory, variables):
        """Returns `outputs` merged with what the step reported, without their types."""
        channels = {key: {"artifacts": [artifact]} for key, artifact in outputs.items()}
        invocation = json.dumps({"inputs": inputs, "outputs": {"artifacts": channels, "outputFile": str(output_file)}})
        container = self.spec["deploymentSpec"]["executors"][self.get_component(name)["executorLabel"]]["container"]
        command = [word.replace("{{$}}", invocation) for word in container["command"] + container["args"]]
        environment = self.environment | {entry["name"]: entry["value"] for entry in container.get("env", [])}
        environment |= variables | {"HOME": str(directory), "TMPDIR": str(directory)}
        if name in self.unforked_steps:
            with (directory / "log").open("w") as log:
                status = subprocess.run(command, env=environment, cwd=directory, stdout=log, stderr=log).returncode
        else:
            (process := FORK_SERVER.Process(target=run_module, args=(command, environment, directory))).start()
            process.join()
            status = process.exitcode
        self.logs.append((directory / "log").read_text())
        if status:
            raise StepError(f"{name}: {self.logs[-1][-3000:]}")
        merged = {key: {"name": str(uuid.uuid4()), "uri": artifact["uri"]} for key, artifact in outputs.items()}
        with suppress(FileNotFoundError):
            for key, channel in json.loads(output_file.read_text())["artifacts"].items():
                [reported] = channel["artifacts"]
                if key != "executor-logs":
                    merged[key] |= {field: reported[field] for field in ("uri", "metadata") if reported.get(field)}
        return merged


class Vertex(Orchestrator):
    """Its steps read and write the artifacts' URIs themselves."""

    def run_task(self, name, inputs, task_root, directory):
        outputs = self.provision_outputs(name, task_root)
        return self.run_container(name, inputs, outputs, directory / "executor_output.json", directory, {})


class Kubeflow(Orchestrator):
    """Its launcher transfers the artifacts with credentials that the step does not get."""

    def __init__(self, path, environment, secrets, **options):
        super().__init__(path, environment, **options)
        self.uploaded_uris = set()
        self.secrets, self.client = secrets, botocore.session.get_session().create_client("s3")

    def run_task(self, name, inputs, task_root, directory):
        def get_local_path(uri):
            scheme, _, path = uri.partition("://")
            return directory / LOCAL_DIRECTORIES[scheme] / path

        for channel in inputs["artifacts"].values():
            self.download_artifact(uri := channel["artifacts"][0]["uri"], get_local_path(uri))
        outputs = self.provision_outputs(name, task_root)
        outputs["executor-logs"] = {"type": {"schemaTitle": "system.Artifact"}, "uri": f"{task_root}/executor-logs"}
        get_local_path(task_root).mkdir(parents=True)
        get_local_path(outputs["executor-logs"]["uri"]).touch()
        variables = self.resolve_secrets(name) | {"KFP_POD_NAME": name, "ARTIFACT_LOCAL_PATH": str(directory)}
        output_file = get_local_path(task_root) / "output_metadata.json"
        merged = self.run_container(name, inputs, outputs, output_file, directory, variables)
        for key, artifact in merged.items():
            if artifact["uri"].partition("://")[0] not in LOCAL_DIRECTORIES:
                raise StepError(f"{name}: the output {key} has no recognized storage URI, and is lost")
            if not (path := get_local_path(artifact["uri"])).exists():
                raise StepError(f"{name}: the declared output {key} is missing at {path}")
            self.upload_artifact(path, artifact["uri"])
        return merged

    def resolve_secrets(self, name):
        executors = [
            platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"][
                self.get_component(name)["executorLabel"]
            ]
            for platform in self.platforms
        ]
        return {
            entry["envVar"]: self.secrets[secret["secretName"]][entry["secretKey"]]
            for executor in executors
            for secret in executor["secretAsEnv"]
            for entry in secret["keyToEnv"]
        }

    def download_artifact(self, uri, path):
        """A directory marker becomes a file, so that the objects under it fail."""
        bucket, _, prefix = uri.partition("://")[2].partition("/")
        for entry in self.client.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", []):
            if (key := entry["Key"]) == prefix or key.startswith(f"{prefix}/"):
                (file := path / key[len(prefix) + 1 :]).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(self.client.get_object(Bucket=bucket, Key=key)["Body"].read())

    def upload_artifact(self, path, uri):
        bucket, _, prefix = uri.partition("://")[2].partition("/")
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            self.uploaded_uris.add(uri)
            self.client.put_object(Bucket=bucket, Key=str(prefix / file.relative_to(path)), Body=file.read_bytes())
