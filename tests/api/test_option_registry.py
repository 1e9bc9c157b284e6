import inspect
from types import SimpleNamespace

import pytest

import fmzoo
from fmzoo.cli import main
from fmzoo.cli.flags import build_parser
from fmzoo.core.errors import InputError
from fmzoo.core.options import Scope
from fmzoo.option_registry import select_options
from fmzoo.options import build_config
from support import run_python

READING_KEYWORDS = {"columns", "config", "date_order", "decimal", "encoding", "join"}
DATA_KEYWORDS = READING_KEYWORDS | {
    *("beam_args", "categorical", "date", "ignore", "item", "label", "multi", "numeric", "positive", "seed"),
    *("split", "task", "time", "user", "valid", "verbose", "weight"),
}
TRAIN_KEYWORDS = DATA_KEYWORDS | {
    *("batch_size", "depth", "dim", "epochs", "force", "hidden", "l2", "learning_rate", "max_rmse", "min_auc"),
    *("model", "reset", "selector", "warm_start"),
}
TRAIN_COMMAND = ["train", "rows.csv", "--out", "run"]


def parse_flags(*arguments):
    return vars(build_parser().parse_args([*TRAIN_COMMAND, *arguments]))


@pytest.mark.parametrize(
    ("scope", "released_keywords"),
    [(Scope.READING, READING_KEYWORDS), (Scope.DATA, DATA_KEYWORDS), (Scope.TRAIN, TRAIN_KEYWORDS)],
)
def test_scope_has_the_released_keywords(scope, released_keywords):
    assert select_options(scope).keys() & TRAIN_KEYWORDS == released_keywords


def test_train_flags_match_the_signature_of_train():
    assert parse_flags().keys() - {"command"} == inspect.signature(fmzoo.train).parameters.keys()


def test_docstring_lists_each_option():
    for name, option in select_options(Scope.READING).items():
        assert f"{name}: {option.help}" in fmzoo.Model.predict.__doc__


def test_unknown_keyword_is_rejected_with_the_closest_option():
    with pytest.raises(TypeError, match=r"'epoch'.*'epochs'"):
        fmzoo.train("rows.csv", out="run", epoch=2)


def test_keyword_of_a_wider_scope_is_rejected():
    with pytest.raises(TypeError, match="'epochs'"):
        fmzoo.compare("rows.csv", out="run", epochs=2)


@pytest.mark.parametrize(
    ("arguments", "name", "expected"),
    [
        (["--l2", "0.5"], "l2", 0.5),
        (["--batch-size", "64"], "batch_size", 64),
        (["--hidden", "8,4"], "hidden", [8, 4]),
        (["--ignore", 'I1..I3, "a,b"', "--ignore", "c"], "ignore", ["I1", "I2", "I3", "a,b", "c"]),
        (["--join", "a,b.csv", "--join", "c.csv"], "join", ["a,b.csv", "c.csv"]),
        (["--beam-args=--a=1 --b"], "beam_args", ["--a=1", "--b"]),
        (["--force"], "force", True),
    ],
)
def test_flag_is_parsed_by_its_declared_type(arguments, name, expected):
    assert parse_flags(*arguments)[name] == expected


@pytest.mark.parametrize(("flag", "value"), [("--date-order", "dym"), ("--hidden", "8,x"), ("--epochs", "1.5")])
def test_invalid_flag_value_is_rejected(flag, value):
    with pytest.raises(InputError, match=f"{flag}.*'{value}'"):
        parse_flags(flag, value)


def test_absent_flags_do_not_override_the_file(write):
    path = write("data: {label: y, item: a}\nmodel: {name: fm}\ntraining: {seed: 3}", "fmzoo.yaml")
    assert build_config(parse_flags("--config", str(path))) == build_config({"config": path})


def test_worker_that_is_not_the_chief_succeeds_without_a_summary(monkeypatch, capsys):
    monkeypatch.setattr("fmzoo.workflows.train", lambda **_: SimpleNamespace(is_chief=False, pushed=False))
    assert main(TRAIN_COMMAND) == 0
    assert capsys.readouterr().out == ""


def test_public_name_reports_the_missing_extra():
    result = run_python("-c", "import sys; sys.modules['pyarrow'] = None; import fmzoo; fmzoo.load")
    assert "uv pip install '.[pipeline]'" in result.stderr.splitlines()[-1]
