import pytest

from fmzoo.cli import main
from fmzoo.core.errors import InputError
from fmzoo.pipeline.beam_options import has_remote_workers, resolve_beam_args, validate_worker_access
from support import make_click_frame

DATAFLOW = ["--runner=DataflowRunner", "--sdk_container_image=registry.example.com/fmzoo:1"]


@pytest.mark.parametrize(
    ("beam_args", "expected"),
    [
        ([], False),
        (["--runner=DirectRunner", "--direct_num_workers=2"], False),
        (["--runner", "dataflow"], True),
        (["--runner=apache_beam.runners.dask.dask_runner.DaskRunner"], True),
        (["--runner=FlinkRunner", "--environment_type=LOOPBACK"], False),
        ([*DATAFLOW, "--runner=FnApiRunner"], False),
        (["step.py", "--runner_v2", "--json_args", '{"a": "--runner=FlinkRunner"}'], False),
    ],
)
def test_remote_workers_follow_from_the_last_runner(beam_args, expected):
    assert has_remote_workers(beam_args) == expected


@pytest.mark.parametrize(
    ("beam_args", "defaults"),
    [
        ([], ["--runner=FnApiRunner", "--sdk_container_image=unused"]),
        (["--runner=FlinkRunner", "--job_name=top_secret"], ["--sdk_container_image=unused"]),
        (["--runner=DataflowRunner", "--setup_file", "./setup.py"], []),
        (DATAFLOW, []),
    ],
)
def test_the_defaults_fill_only_what_is_omitted(beam_args, defaults):
    assert resolve_beam_args(beam_args) == [*defaults, *beam_args]


def test_dataflow_needs_an_image():
    with pytest.raises(InputError, match="--sdk_container_image=IMAGE"):
        resolve_beam_args(["--runner=DataflowRunner"])


@pytest.mark.parametrize(
    "beam_args",
    [
        "--s3_secret_access_key=hunter2",
        "--s3_session_token hunter2",
        "--environment_options=process_variables=AWS_SECRET_ACCESS_KEY=hunter2",
        """'--environment_config={"env": {"AWS_SECRET_ACCESS_KEY": "hunter2"}}'""",
        "--s3_endpoint_url=http://user:hunter2@localhost:9000",
    ],
)
def test_a_credential_is_rejected_and_not_repeated(beam_args, tmp_path, capsys):
    assert main(["train", "rows.csv", "--out", str(tmp_path / "out"), f"--beam-args={beam_args}"]) == 2
    error = capsys.readouterr().err
    assert "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" in error
    assert "hunter2" not in error
    assert not (tmp_path / "out").exists()


def test_dataflow_rejects_a_local_root(write, tmp_path, capsys):
    path = write(make_click_frame(200).to_csv(index=False))
    assert (
        main(["train", str(path), "--label=click", f"--out={tmp_path}/out", f"--beam-args={' '.join(DATAFLOW)}"]) == 2
    )
    assert "give a gs:// or s3:// URI in --pipeline-root" in capsys.readouterr().err


def test_only_workers_in_containers_reject_local_inputs():
    validate_worker_access(["--runner=FlinkRunner"], "/shared/root", ["/shared/rows.csv"])
    validate_worker_access(DATAFLOW, "gs://shop/root", ["gs://shop/rows.csv"])
    with pytest.raises(InputError, match="URIs for the data"):
        validate_worker_access(["--runner=FlinkRunner", "--environment_type=DOCKER"], "s3://shop/root", ["rows.csv"])
