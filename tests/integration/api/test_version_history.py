"""`fmzoo versions` and `fmzoo rollback`."""

import json
import shutil
from datetime import datetime, timezone

import numpy as np
import pytest

import fmzoo
from fmzoo.cli import main
from fmzoo.core import filesystem
from fmzoo.serving.publishing import push_version
from pipeline_support import FAST_TRAIN_OPTIONS, TEMPLATE_FRAME


def push_copy(run, out):
    return push_version({str(run.saved_model): filesystem.list_files(str(run.saved_model))}, f"{out}/serving")


@pytest.mark.slow
def test_a_rollback_keeps_the_records_and_restores_the_gates_baseline(fast_run, fast_run_file, tmp_path, capsys):
    start_time, out = datetime.now(timezone.utc), tmp_path / "run"
    shutil.copytree(fast_run.out, out, ignore=shutil.ignore_patterns("pipeline"))
    options = FAST_TRAIN_OPTIONS | {"model": "linear", "epochs": 1}
    forced = fmzoo.train(fast_run_file, out=out, force=True, **options)
    assert main(["rollback", str(out)]) == 0
    assert "3 (restores 1)" in capsys.readouterr().out

    versions = fmzoo.list_versions(out)
    assert versions.model.tolist() == ["fm", "linear", "fm"]
    assert versions.metrics.tolist() == [fast_run.metrics, forced.metrics, fast_run.metrics]
    assert versions.gate.str.partition(":")[0].tolist() == ["passed", "forced, though it failed", "passed"]
    assert (versions.data[2], versions.rows[2]) == ([str(fast_run_file)], len(TEMPLATE_FRAME))
    assert versions.time[1] < start_time < versions.time[2] < versions.time[3]
    for name in ("fmzoo.yaml", "report.html"):
        assert (
            (out / name).read_bytes() == (fast_run.out / name).read_bytes() != (out / "versions/2" / name).read_bytes()
        )
    assert np.array_equal(fmzoo.load(out).predict(TEMPLATE_FRAME), fmzoo.load(fast_run.out).predict(TEMPLATE_FRAME))

    again = fmzoo.train(fast_run_file, out=out, **options)
    assert not again.pushed
    assert "no worse than version 3" in again.verdict.checks[0].rule


@pytest.mark.parametrize("is_remote", [False, True])
def test_each_rollback_goes_further_back(is_remote, clicks, tmp_path, request, capsys):
    out = request.getfixturevalue("bucket") if is_remote else str(tmp_path)
    for _ in range(4):
        push_copy(clicks, out)
    filesystem.delete_path(f"{out}/serving/2/saved_model.pb")
    assert [fmzoo.rollback(out), fmzoo.rollback(f"{out}/serving")] == [5, 6]
    with pytest.raises(fmzoo.InputError, match="has no version before version 1"):
        fmzoo.rollback(out)
    filesystem.write_file("{", out, "serving/3/assets.extra/fmzoo.json")
    for number, expected in [(2, "missing or incomplete"), (9, "missing"), (6, "already the latest"), (3, "corrupt")]:
        with pytest.raises(fmzoo.InputError, match=expected):
            fmzoo.rollback(out, to=number)
    filesystem.delete_path(f"{out}/serving/1/variables")
    with pytest.raises(fmzoo.InputError, match="it has no weights"):
        fmzoo.rollback(out, to=1)
    assert fmzoo.rollback(out, to=4) == 7

    assert main(["versions", out, "--json"]) == 0
    records = json.loads(capsys.readouterr().out)
    assert [record["restored_from"] for record in records] == [None, None, None, None, 3, 1, 4]
    assert main(["versions", out]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].split() == ["2", "incomplete"]
    assert f"AUC {clicks.metrics['auc']:.4f}" in lines[7]
