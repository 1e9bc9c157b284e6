"""Other ways to run the same pipeline, and a run that is killed."""

import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest

import fmzoo
from fmzoo.demo import generate_play_log
from pipeline_support import FAST_TRAIN_FLAGS, FAST_TRAIN_OPTIONS, TEMPLATE_FRAME
from support import run_fmzoo, run_python

pytestmark = pytest.mark.slow

# Imports once, and forks a run for each step, which dies where that step has done some of its writing.
KILL_SCRIPT = """
import os, signal, sys
from tfx.orchestration.portable import python_executor_operator as operator
import fmzoo.pipeline.local_runner
from fmzoo.cli import main
from fmzoo.core import filesystem

def kill_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)

def kill_in_step(step, run=operator.run_with_executor):
    def run_step(info, executor):
        if info.pipeline_node.node_info.id != step:
            return run(info, executor)
        if step == "Pusher":
            filesystem.copy_files = lambda *arguments, copy=filesystem.copy_files: kill_process(copy(*arguments))
        run(info, executor)
        for [artifact] in info.output_dict.values():
            for name in filesystem.list_files(artifact.uri)[:1]:
                os.remove(os.path.join(artifact.uri, name))
        kill_process()
    return run_step

for step in sys.argv[1].split():
    if not os.fork():
        operator.run_with_executor = kill_in_step(step)
        os._exit(main(sys.argv[2:]))
    print(step, os.wait()[1], *(name for name in os.listdir("run/serving") if name.isdigit()), flush=True)
"""


def test_a_kill_in_any_step_leaves_the_last_version_and_the_next_run_goes_on(fast_run, fast_run_file, tmp_path):
    shutil.copytree(fast_run.out / "serving", tmp_path / "run" / "serving")
    steps = [step for step in fast_run.seconds if step != "Reporter"]
    killed = run_python(
        "-c", KILL_SCRIPT, " ".join(steps), "train", fast_run_file, *FAST_TRAIN_FLAGS, "--out", "run", cwd=tmp_path
    )
    assert killed.stdout.splitlines() == [f"{step} 9 1" for step in steps], killed.stderr
    expected = fmzoo.load(fast_run.out).predict(TEMPLATE_FRAME)
    assert np.array_equal(fmzoo.load(tmp_path / "run").predict(TEMPLATE_FRAME), expected)
    run = fmzoo.train(fast_run_file, out=tmp_path / "run", **FAST_TRAIN_OPTIONS)
    assert [step for step, seconds in run.seconds.items() if seconds] == ["Evaluator", "Pusher", "Reporter"]
    assert sorted(os.listdir(run.out / "serving")) == ["1", "2"]
    np.testing.assert_allclose(fmzoo.load(run.out).predict(TEMPLATE_FRAME), expected, atol=1e-6)


def train_on_two_workers(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{entry.getsockname()[1]}" for entry in (first, second)]}
    command = [sys.executable, "-m", "fmzoo", "train", *map(str, arguments)]
    tasks = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in (0, 1)]
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    workers = [
        subprocess.Popen(command, env=environment | {"TF_CONFIG": task}, stdout=subprocess.PIPE, text=True)
        for task in tasks
    ]
    try:
        chief, other = (worker.communicate(timeout=300)[0] for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    assert "on 2 devices" in chief
    assert not other


def test_two_workers_train_a_retrieval_model(write, tmp_path):
    flags = ["--user=user", "--item=track", "--dim=16", "--temperature=0.25", "--epochs=8", "--out", tmp_path / "run"]
    train_on_two_workers(write(generate_play_log()[0].to_csv(index=False)), *flags)
    assert fmzoo.load(tmp_path / "run").recommend(["jazz-fan-3"]).track.str.startswith("jazz").mean() >= 0.8


def test_two_workers_push_one_model_that_matches_one_devices(fast_run_file, fast_run, tmp_path):
    train_on_two_workers(fast_run_file, *FAST_TRAIN_FLAGS, "--out", tmp_path)
    assert os.listdir(tmp_path / "serving") == ["1"]
    np.testing.assert_allclose(
        fmzoo.load(tmp_path).predict(TEMPLATE_FRAME), fmzoo.load(fast_run.out).predict(TEMPLATE_FRAME), atol=1e-3
    )


def test_two_runs_at_once_are_serialized(fast_run_file, tmp_path):
    command = [sys.executable, "-m", "fmzoo", "train", fast_run_file, *FAST_TRAIN_FLAGS, "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as other:
        output = run_fmzoo(*command[3:]).stdout + other.communicate()[0]
    assert sorted(os.listdir(tmp_path / "serving")) == ["1", "2"]
    assert output.count("no worse than version 1") == 2
