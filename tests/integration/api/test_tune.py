"""`fmzoo tune`. The search itself has unit tests."""

import json
import shlex
import shutil

import pytest

import fmzoo
from fmzoo.cli import main
from fmzoo.pipeline.encoded_dataset import EncodedDataset


@pytest.fixture(scope="module")
def interrupted_search(prices, tmp_path_factory):
    """The options of a search whose second trial diverged, and whose fourth was interrupted."""
    directory = tmp_path_factory.mktemp("tune with spaces")
    prices[:1500].to_csv(directory / "prices.csv", index=False)
    (directory / "start.yaml").write_text("model: {name: fm, dim: 1}\ntraining: {epochs: 2, l2: 0.0001}")
    options = {"data": directory / "prices.csv", "out": directory / "run", "config": directory / "start.yaml"}
    options |= {"label": "price", "models": "fm"}
    train_model, errors = EncodedDataset.train_model, [None, fmzoo.Diverged(), None, KeyboardInterrupt()]

    def train_or_fail(dataset, config):
        if error := errors.pop(0):
            raise error
        return train_model(dataset, config)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(EncodedDataset, "train_model", train_or_fail)
        fmzoo.tune(**options)
    return options


def test_finished_trials_survive_an_interruption_and_a_moved_file(interrupted_search, tmp_path):
    assert (interrupted_search["out"] / "best.yaml").exists()
    copy = shutil.copy(interrupted_search["data"], tmp_path)
    result = fmzoo.tune(**interrupted_search | {"data": copy}, timeout=0)
    assert sorted(result.trials.index) == [1, 2, 3]
    assert result.trials.rmse.isna().to_dict() == {1: False, 2: True, 3: False}
    assert result.trials.loc[1, ["model", "dim", "epochs"]].tolist() == ["fm", 1, 2]
    assert result.metrics["rmse"] == result.trials.rmse.min()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "the setting training.seed has changed; give restart=True"),
        ({"categorical": "town"}, "the setting data.features has changed"),
        ({"models": ["fm", "linear"]}, "the list of models"),
        ({"models": "mf"}, "mf needs the user's and the item's columns"),
        ({"trials": 0}, "trials= must be at least 1, not 0"),
        ({"timeout": float("nan")}, "timeout= must be at least 0, not nan"),
    ],
)
def test_other_options_are_rejected(interrupted_search, options, message):
    with pytest.raises(fmzoo.InputError, match=message):
        fmzoo.tune(**interrupted_search | options)


def test_other_data_is_rejected(interrupted_search, write):
    header, _, *lines = interrupted_search["data"].read_text().splitlines()
    with pytest.raises(fmzoo.InputError, match="the training data has changed"):
        fmzoo.tune(**interrupted_search | {"data": write("\n".join([header, *lines]))})


def test_corrupt_history_and_overwriting_the_config_are_rejected(interrupted_search, write, tmp_path):
    write('{"trials": [', "tuning.json")
    with pytest.raises(fmzoo.InputError, match=r"tuning\.json is corrupt"):
        fmzoo.tune(**interrupted_search | {"out": tmp_path})
    with pytest.raises(fmzoo.InputError, match="would be overwritten"):
        fmzoo.tune(**interrupted_search | {"config": interrupted_search["out"] / "best.yaml"})


def test_command_resumes_and_ends_with_a_command_that_pushes_the_best_trial(interrupted_search, tmp_path, capfd):
    out = shutil.copytree(interrupted_search["out"], tmp_path / "a run", ignore=shutil.ignore_patterns("pipeline"))
    flags = [f"--{name}={value}" for name, value in (interrupted_search | {"out": out}).items() if name != "data"]
    arguments = ["tune", str(interrupted_search["data"]), *flags, "--trials", "5"]
    assert main(arguments) == 0
    output, progress = capfd.readouterr()
    assert [line[:12] for line in progress.splitlines() if line.startswith("Trial")] == ["Trial 4 of 5", "Trial 5 of 5"]
    _, best_line, *_, command = output.splitlines()
    errors = [trial["metrics"].get("rmse", 1e99) for trial in json.loads((out / "tuning.json").read_text())["trials"]]
    assert int(best_line.split()[0]) == errors.index(min(errors)) + 1 > 1

    assert main([*shlex.split(command)[1:], "--force"]) == 0
    rmse = float(capfd.readouterr().out.partition("RMSE ")[2].partition(",")[0])
    assert rmse == pytest.approx(min(errors), rel=1e-4)
    assert main(arguments) == 0  # The pushed version does not invalidate the trials.
    assert capfd.readouterr().out == output
