"""Compiles the pipeline for Kubeflow Pipelines and Vertex AI."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from kfp.pipeline_spec.pipeline_spec_pb2 import PipelineDeploymentConfig
from tfx.orchestration.kubeflow.v2.kubeflow_v2_dag_runner import KubeflowV2DagRunner, KubeflowV2DagRunnerConfig

from fmzoo.core.object_stores import get_scheme
from fmzoo.pipeline.beam_options import has_remote_workers
from fmzoo.pipeline.factory import create_pipeline
from fmzoo.pipeline.kubeflow_step import SERVING_DIRECTORY_VARIABLE
from fmzoo.pipeline.run import RunContext

STEP_COMMAND = ["python", "-m", "fmzoo.pipeline.kubeflow_step"]
RUN_ID_PLACEHOLDER = "{{$.pipeline_job_uuid}}"
CREDENTIAL_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
# The Kubernetes secret of Kubeflow's own store, and its keys for those variables.
KUBEFLOW_SECRET, KUBEFLOW_SECRET_KEYS = "mlpipeline-minio-artifact", ("accesskey", "secretkey")


@dataclass(frozen=True)
class Cluster:
    """How a cluster runs the pipeline.

    Attributes:
        image: The container image of every component.
        pipeline_root: Where the cluster stores the artifacts.
        accelerator: The type and the number of the Trainer's accelerators.
        s3_endpoint: The URL of the S3 server, as the pods reach it.
        s3_secret: The name of a Kubernetes secret whose keys are `CREDENTIAL_VARIABLES`.
    """

    image: str
    pipeline_root: str
    accelerator: tuple[str, int] | None
    s3_endpoint: str | None
    s3_secret: str | None


def compile_pipeline(context: RunContext, cluster: Cluster, path: Path, previous_version_number: int) -> None:
    """Writes the pipeline's YAML specification.

    Args:
        context: Its inputs must be paths, and it must have a `serving_directory`.
        cluster: The settings that a local run does not have.
        path: The file to write.
        previous_version_number: The latest version now, or 0 for none. `reset` and `force` expire once it is not.
    """
    pipeline = create_pipeline(
        **context.pipeline_arguments,
        replacing=previous_version_number,
        pipeline_root=cluster.pipeline_root,
        run_directory="",  # The steps may have no credentials for the root, and a bucket reuses no number anyway.
        # A cluster's cache cannot detect a changed input file, and whoever starts a run can turn it on.
        stamps={"ExampleGen": RUN_ID_PLACEHOLDER},
    )
    if cluster.accelerator:
        [trainer] = (component for component in pipeline.components if component.id == "Trainer")
        accelerator_type, count = cluster.accelerator
        resources = PipelineDeploymentConfig.PipelineContainerSpec.ResourceSpec(
            accelerator={"type": accelerator_type, "count": count}
        )
        trainer.with_platform_config(resources)
    config = KubeflowV2DagRunnerConfig(
        default_image=cluster.image, default_commands=STEP_COMMAND, use_pipeline_spec_2_1=True
    )
    # TFX's own file would have only this part of the job, which lacks the root.
    spec = KubeflowV2DagRunner(config).run(pipeline, write_out=False)["pipelineSpec"]
    spec["defaultPipelineRoot"] = cluster.pipeline_root
    executors = spec["deploymentSpec"]["executors"]
    for label, executor in executors.items():
        variables = {"AWS_ENDPOINT_URL": cluster.s3_endpoint}
        variables[SERVING_DIRECTORY_VARIABLE] = context.serving_directory if label == "ExampleGen_executor" else None
        executor["container"]["env"] = [{"name": name, "value": value} for name, value in variables.items() if value]
    opened_uris = [context.serving_directory, *context.input_files]
    opened_uris += [cluster.pipeline_root] * has_remote_workers(context.beam_args)
    uses_kubeflow_store = "minio" in map(get_scheme, opened_uris)
    secret = cluster.s3_secret or (KUBEFLOW_SECRET if uses_kubeflow_store else None)
    documents = [spec, _build_platform_spec(list(executors), secret)] if secret else [spec]
    path.write_text(yaml.safe_dump_all(documents), encoding="utf-8")


def _build_platform_spec(executor_labels: list[str], secret: str) -> dict[str, Any]:
    """Returns the document by which Kubeflow gives the steps the credentials in `secret`. Its launcher passes none."""
    keys = KUBEFLOW_SECRET_KEYS if secret == KUBEFLOW_SECRET else CREDENTIAL_VARIABLES

    def build_executor() -> dict[str, Any]:  # A shared object would become a YAML anchor.
        mapping = [{"secretKey": key, "envVar": name} for key, name in zip(keys, CREDENTIAL_VARIABLES, strict=True)]
        return {"secretAsEnv": [{"secretName": secret, "keyToEnv": mapping}]}

    executors = {label: build_executor() for label in executor_labels}
    return {"platforms": {"kubernetes": {"deploymentSpec": {"executors": executors}}}}
