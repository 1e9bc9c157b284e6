"""The compiled pipeline, under the stand-ins for Kubeflow's launcher and for Vertex AI."""

import json
import os
import sys

import numpy as np
import pytest
import yaml
from google.protobuf import json_format
from kfp import components
from kfp.pipeline_spec import pipeline_spec_pb2

import fmzoo
from fmzoo.core import filesystem
from kubeflow_support import Kubeflow, StepError, Vertex
from pipeline_support import FAST_TRAIN_OPTIONS, TEMPLATE_FRAME
from s3_support import ACCESS_KEY, SECRET_KEY
from support import ROOT, make_click_frame

SECRETS = {"mlpipeline-minio-artifact": {"accesskey": ACCESS_KEY, "secretkey": SECRET_KEY}}


def build_pod_environment():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    return environment | {"PATH": path, "AWS_EC2_METADATA_DISABLED": "true"}


@pytest.fixture
def minio(bucket):
    uri = bucket.replace("s3", "minio", 1)
    filesystem.write_file(TEMPLATE_FRAME.to_csv(index=False), uri, "clicks", "day-1.csv")
    return uri


def compile_on_minio(minio, directory, **options):
    options |= {"pipeline_root": f"{minio}/root", "s3_endpoint": os.environ["AWS_ENDPOINT_URL"], **FAST_TRAIN_OPTIONS}
    return fmzoo.compile(f"{minio}/clicks", out=directory, **options)


def test_the_compiled_file_is_valid_and_holds_no_credentials(minio, tmp_path):
    file = compile_on_minio(minio, tmp_path, image="shop/fmzoo:1", accelerator="nvidia.com/gpu:2", s3_secret="shop")
    spec, platform = yaml.safe_load_all(file.read_text())
    assert json_format.ParseDict(spec, pipeline_spec_pb2.PipelineSpec()).default_pipeline_root == f"{minio}/root"
    json_format.ParseDict(platform, pipeline_spec_pb2.PlatformSpec())
    assert components.load_component_from_file(str(file)).name == "fmzoo"
    for text in (str(ROOT), sys.prefix, "{{$.in", ACCESS_KEY, SECRET_KEY):
        assert text not in file.read_text()
    containers = {name: entry["container"] for name, entry in spec["deploymentSpec"]["executors"].items()}
    assert {entry["image"] for entry in containers.values()} == {"shop/fmzoo:1"}
    assert containers["Trainer_executor"]["resources"] == {"accelerator": {"type": "nvidia.com/gpu", "count": "2"}}
    keys = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key"}
    assert Kubeflow(file, {}, {"shop": keys}).resolve_secrets("Pusher") == keys


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"data": "hdfs://cluster/log"}, "the scheme hdfs:// is not supported"),
        ({"pipeline_root": "hdfs://cluster/root"}, "the scheme hdfs:// is not supported"),
        ({"serving_folder": "hdfs://cluster/serving"}, "the scheme hdfs:// is not supported"),
        ({"pipeline_root": "/mnt/volume"}, "pipeline_root= must be a minio://, s3:// or gs:// URI"),
        ({"serving_folder": "/mnt/volume"}, "serving_folder= must be a minio://, s3:// or gs:// URI"),
        ({"s3_endpoint": "http://key:secret@minio:9000"}, "without credentials$"),
        ({"keep_versions": 0}, "keep_versions= must be a positive integer"),
    ],
)
def test_what_a_cluster_cannot_use_is_refused(options, expected, clicks_file, tmp_path):
    defaults = {"data": clicks_file, "pipeline_root": tmp_path.as_uri(), "label": "click", "out": tmp_path}
    with pytest.raises(fmzoo.InputError, match=expected):
        fmzoo.compile(**defaults | options)
    assert not (tmp_path / "pipeline.yaml").exists()


@pytest.mark.slow
def test_kubeflow_pushes_the_local_runs_model_and_a_recurring_run_continues_from_it(minio, fast_run, tmp_path):
    file = compile_on_minio(minio, tmp_path, warm_start=True)
    kubeflow = Kubeflow(file, build_pod_environment(), SECRETS, unforked_steps=["SchemaGen"])
    outputs = kubeflow.run_pipeline()
    assert all(artifact["uri"].startswith(f"{minio}/root/") for task in outputs.values() for artifact in task.values())
    expected = fmzoo.load(fast_run.out).predict(TEMPLATE_FRAME)
    np.testing.assert_allclose(fmzoo.load(f"{minio}/root").predict(TEMPLATE_FRAME), expected, atol=1e-5)

    next_day = make_click_frame(seed=1).set_axis(TEMPLATE_FRAME.columns, axis=1)
    filesystem.write_file(next_day.to_csv(index=False), minio, "clicks", "day-2.csv")
    kubeflow.unforked_steps = []
    for name in ("ExampleGen", "Transform"):
        container = kubeflow.spec["deploymentSpec"]["executors"][f"{name}_executor"]["container"]
        container["args"].append("--runner=kubeflow_support.ClusterRunner")
    first_examples, outputs = outputs["ExampleGen"]["examples"], kubeflow.run_pipeline()
    assert first_examples["uri"] in kubeflow.uploaded_uris
    assert outputs["ExampleGen"]["examples"]["uri"] not in kubeflow.uploaded_uris  # The workers wrote it.
    report = filesystem.read_bytes(outputs["Reporter"]["report"]["uri"], "report.html").decode()
    assert "pushed as version 2" in report
    assert "no worse than version 1" in report
    warm_start_version = filesystem.read_bytes(outputs["Trainer"]["model"]["uri"], "warm_start.json")
    assert json.loads(warm_start_version) == f"{minio}/root/serving/1"
    assert fmzoo.list_versions(f"{minio}/root").rows.tolist() == [3000, 6000]
    assert not any(SECRET_KEY in text for text in [report, *kubeflow.logs])

    kubeflow.platforms, kubeflow.logs = [], []
    with pytest.raises(StepError, match=r"(?s)^ExampleGen.*serving.*no credentials were found"):
        kubeflow.run_pipeline()


@pytest.mark.slow
def test_vertex_pushes_the_local_runs_model(fast_run_file, fast_run, tmp_path):
    # Cloud Storage has no emulator on conda-forge. Like its URIs, these are not paths that Python can open.
    file = fmzoo.compile(fast_run_file, out=tmp_path, pipeline_root=(tmp_path / "root").as_uri(), **FAST_TRAIN_OPTIONS)
    Vertex(file, build_pod_environment()).run_pipeline()
    expected = fmzoo.load(fast_run.out).predict(TEMPLATE_FRAME)
    np.testing.assert_allclose(fmzoo.load(tmp_path / "root").predict(TEMPLATE_FRAME), expected, atol=1e-5)
