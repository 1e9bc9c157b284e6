import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from fmzoo.cli import main
from support import make_click_frame, run_python

# Runs a command, blocks and lists its attempts to leave this machine, and lists what it imported.
AUDITED_CLI_SCRIPT = """
import json, sys
outside = []
def audit_event(event, arguments):
    host = {"socket.getaddrinfo": lambda: arguments[0], "socket.connect": lambda: arguments[1][0]}.get(event)
    if host and host() not in ("127.0.0.1", "localhost", "::1"):
        outside.append(str(host()))
        raise OSError("refused by the test")
sys.addaudithook(audit_event)
from fmzoo.cli import main
try:
    raise SystemExit(main(sys.argv[2:]))
finally:
    json.dump({"outside": outside, "modules": list(sys.modules)}, open(sys.argv[1], "w"))
"""


@pytest.fixture
def run_audited_cli(tmp_path):
    def run_command(*arguments):
        result = run_python("-c", AUDITED_CLI_SCRIPT, tmp_path / "watch.json", *arguments, cwd=tmp_path)
        audit = json.loads((tmp_path / "watch.json").read_text())
        assert audit["outside"] == []
        return result, set(audit["modules"])

    return run_command


@pytest.mark.slow
def test_train_shows_the_feature_types_and_a_summary_and_keeps_the_logs_in_a_file(
    run_audited_cli, clicks_file, tmp_path
):
    flags = ["--categorical", "age", "--ignore", "spend,code", "--dim", "4", "--hidden", "8,8", "--l2", "0.5"]
    flags += ["--epochs", "2", "--batch-size", "64", "--seed", "3", "--no-refit", "--no-target-statistics"]
    result, _ = run_audited_cli("train", clicks_file, "--label", "click", "--out", "my run", *flags)
    assert result.returncode == 0, result.stderr
    table = [line.split() for line in result.stderr.splitlines()]
    assert len(table) == len(make_click_frame().columns) + 3
    assert ["age", "categorical"] in table
    assert ["code", "ignore"] in table
    assert "l2 0.5, epoch 2 of 2" in result.stdout
    assert "Repeat      --no-target-statistics\n" in result.stdout
    assert "fmzoo serve 'my run'" in result.stdout
    assert len(result.stdout.splitlines()) == 9
    assert "Trainer took" in (tmp_path / "my run" / "train.log").read_text()
    assert "batch_size: 64" in (tmp_path / "my run" / "fmzoo.yaml").read_text()


def test_predict_needs_no_label_no_tfx_and_no_beam(run_audited_cli, clicks, model, write):
    frame = make_click_frame(50, seed=2).drop(columns=["click", "row"]).assign(extra="x")
    result, modules = run_audited_cli("predict", clicks.out, write(frame.to_csv(index=False)))
    assert result.stderr == ""
    assert not modules & {"tfx", "apache_beam", "tensorflow_transform"}
    assert np.array_equal(pd.read_csv(io.StringIO(result.stdout), dtype="float32").prediction, model.predict(frame))


def test_load_and_the_server_import_no_tfx_and_no_beam(clicks):
    script = f"import sys, fmzoo, fmzoo.serving.server; fmzoo.load({str(clicks.out)!r}); print(*sys.modules)"
    modules = set(run_python("-c", script).stdout.split())
    assert "tensorflow" in modules
    assert not modules & {"tfx", "apache_beam", "tensorflow_transform"}


def test_evaluate_writes_json_with_null_for_an_undefined_metric(clicks, clicks_file, model, write, capfd):
    assert main(["evaluate", str(clicks.out), str(clicks_file), "--json"]) == 0
    assert json.loads(capfd.readouterr().out) == model.evaluate(make_click_frame())
    assert main(["evaluate", str(clicks.out), str(write(make_click_frame(1).to_csv(index=False))), "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["auc"] is None


def test_predict_on_a_header_alone_gives_a_header_alone(clicks, write, capfd):
    assert main(["predict", str(clicks.out), str(write(make_click_frame(0).to_csv(index=False)))]) == 0
    assert capfd.readouterr().out == "prediction\n"


def test_a_bad_row_leaves_no_partial_output(clicks, write, capfd):
    frame = make_click_frame(40_000).astype({"age": object})
    frame.loc[39_999, "age"] = "old"
    assert main(["predict", str(clicks.out), str(write(frame.to_csv(index=False)))]) == 2
    out, err = capfd.readouterr()
    assert out == ""
    assert "row 40000, column 'age': 'old'" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train FILE --label click", "required: --out"),
        ("train FILE --out run", "--label"),
        ("train FILE --out run --label click --epoch 2", "did you mean '--epochs'?"),
        ("train FILE --ou run --label click", "did you mean '--out'?"),
        ("trian FILE", "did you mean 'train'?"),
        ("train FILE --out run --label click --model deepfn", "did you mean 'deepfm'?"),
        ("compare FILE --out run --label click --models fm,deepfn", "did you mean 'deepfm'?"),
        ("train FILE --out run --label click --time agee", "did you mean 'age'?"),
        ("train FILE --out run --label click --weight item", "row 1, column 'item'"),
        ("train FILE --out run --label click --encoding latin-99", "no encoding 'latin-99'"),
        ("train FILE --out run --label click --model mf", "--user and --item"),
        ("train FILE --out run --label click --model gbfm --warm-start", "--warm-start"),
        ("train FILE --out run --label click --max-rmse 1", "does not fit a binary task"),
        ("compile FILE --out run --label click --pipeline-root /x --accelerator gpu:x", "--accelerator must"),
        ("train FILE --out run --label clik", "did you mean 'click'?"),
        ("train FILE --out run --label click --numeric items", "did you mean 'item'?"),
        ("train FILE --out run --label click --numeric item", "row 1, column 'item'"),
        ("train FILE --out run --label site", "every label is 'home'"),
        ("train FILE --out run --label click --model fm --hidden 8", "no setting 'hidden'"),
        ("train FILE --out run --label click --valid absent.csv", "absent.csv does not exist"),
        ("train FILE --out run --config absent.yaml", "absent.yaml cannot be read"),
        ("train FILE --out FILE --label click", "cannot be written"),
        ("train FILE --out run[1] --label click", "without * ? or ["),
        ("train absent.csv --out run --label click", "absent.csv does not exist"),
        ("train . --out run --label click", "whose files are all read as data"),
        ("predict . FILE", "holds no pushed model"),
        ("predict PRICES FILE", "has no column 'kind'"),
        ("train FILE --out run --label click --item click", "--item must name"),
        ("recommend PRICES --users FILE --items FILE", "trained without --item"),
        ("serve PRICES --port 70000", "invalid port"),
    ],
)
def test_invalid_input_gets_one_line_before_tensorflow_loads(
    run_audited_cli, clicks_file, regression, tmp_path, arguments, message
):
    known = {"FILE": clicks_file, "PRICES": regression.out}
    result, modules = run_audited_cli(*(known.get(word, word) for word in arguments.split()))
    [line] = result.stderr.splitlines()
    assert result.returncode == 2
    assert message in line
    assert result.stdout == ""
    assert "tensorflow" not in modules
    assert not (tmp_path / "run").exists()


def test_help_loads_nothing_heavy(run_audited_cli):
    result, modules = run_audited_cli("train", "--help")
    assert "--label" in result.stdout
    assert not modules & {"tensorflow", "keras", "duckdb", "pandas", "numpy"}


def test_a_missing_extra_gets_the_install_command():
    result = run_python("-c", "import sys; sys.modules['duckdb'] = None; import fmzoo.__main__", "demo")
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert "uv pip install '.[pipeline]'" in line


def fill_disk(_):
    with tf.io.gfile.GFile("/dev/full", "w") as file:
        file.write("x" * 2**20)


def delete_run(run_directory):
    shutil.rmtree(run_directory)
    tf.io.gfile.listdir(str(run_directory))


@pytest.mark.parametrize(("fail", "message"), [(fill_disk, "no space is left"), (delete_run, "was deleted")])
def test_a_storage_failure_in_a_step_gets_one_line(clicks_file, tmp_path, monkeypatch, capfd, fail, message):
    monkeypatch.setattr("fmzoo.pipeline.components.example_gen.build_input_shards", lambda *_: fail(tmp_path / "run"))
    assert main(["train", str(clicks_file), "--label", "click", "--out", str(tmp_path / "run")]) == 1
    errors = capfd.readouterr().err
    assert message in errors.splitlines()[-1]
    assert "Traceback" not in errors
