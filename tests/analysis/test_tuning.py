import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmzoo.analysis.search_space import MAX_TABLE_ELEMENTS, PARAMETERS, apply_offsets
from fmzoo.analysis.tuning import Search, Trial
from fmzoo.core.config import ModelConfig
from fmzoo.core.errors import Diverged
from fmzoo.options import build_config

FM = {"model": "fm", "dim": 16, "learning_rate": 0.02, "prior_precision": 4.0, "max_epochs": 8}
DEEPFM = FM | {"model": "deepfm", "hidden": [128, 64], "learning_rate": 0.003, "prior_precision": 2e4}
ORIGIN = dict.fromkeys(PARAMETERS, 0)
OFFSETS = st.fixed_dictionaries(
    {
        name: st.integers(low, high) if isinstance(low, int) else st.floats(low, high)
        for name, (_, low, high) in PARAMETERS.items()
    }
)


def compute_rmse(options):
    """Its minimum is 1, for an FM with four times the dimension and half the learning rate."""
    distance = math.log2(options["dim"] / 64) ** 2 + math.log2(options["learning_rate"] / 0.01) ** 2
    return 1 + distance + 3 * (options["model"] != "fm")


def run_search(search, trial_count, objective=compute_rmse, trials=()):
    trials = list(trials)
    while len(trials) < trial_count:
        offsets, options = search.propose_trial(trials, 1000, 10)
        value = objective(options)
        trials.append(Trial(offsets, options, {} if value is None else {search.metric: value}, 0))
    return trials


def test_offsets_scale_the_center():
    offsets = {"dim": 1, "width": -1, "layers": 1, "learning_rate": -1.0, "regularization": 2.0, "epochs": 1}
    changes = {"dim": 32, "hidden": [64, 32, 32], "learning_rate": 0.0015, "prior_precision": 8e4, "max_epochs": 16}
    assert apply_offsets(DEEPFM, offsets, 1000, 10) == DEEPFM | changes
    assert apply_offsets(DEEPFM, ORIGIN, 1000, 10) == DEEPFM


@pytest.mark.parametrize(("field_count", "expected"), [(10, 0.04), (200, 0.01)])
def test_learning_rate_is_scaled_from_the_default_for_the_field_count(field_count, expected):
    assert apply_offsets({"model": "linear"}, {"learning_rate": 1.0}, 1000, field_count)["learning_rate"] == expected


@pytest.mark.parametrize("name", ["linear", "ffm", "xdeepfm", "twotower"])
@given(offsets=OFFSETS, is_at_minimum=st.booleans(), vocabulary_size=st.integers(1, 2**28))
def test_every_point_is_a_valid_configuration(name, offsets, is_at_minimum, vocabulary_size):
    spec = ModelConfig(name).spec
    limits = {"dim": (spec.max_dim, 1), "hidden": ([8192], [1]), "depth": (6, 1)}
    center = {"model": name, "epochs": 1, "temperature": (10, 0.02)[is_at_minimum]}
    center |= {key: values[is_at_minimum] for key, values in limits.items() if key in spec.settings}
    options = apply_offsets(center, offsets, vocabulary_size, 10)
    assert options.keys() == {*center, "learning_rate"}
    dim = build_config(options).model.dim or 0
    assert dim <= center.get("dim", 0) or dim * vocabulary_size <= MAX_TABLE_ELEMENTS


@pytest.mark.parametrize(("metric", "sign"), [("rmse", 1), ("auc", -1)])
def test_search_starts_with_the_defaults_and_approaches_the_optimum(metric, sign, capfd):
    search = Search([DEEPFM, FM], metric, seed=0)
    trials = run_search(search, 30, lambda options: sign * compute_rmse(options))
    assert [trial.options for trial in trials[:2]] == [DEEPFM, FM]
    assert compute_rmse(trials[search.rank_trials(trials)[0]].options) < 1.1
    assert sum(trial.options["model"] == "fm" for trial in trials[-10:]) >= 8
    assert capfd.readouterr().err == ""


def test_resumed_search_equals_an_uninterrupted_one_and_depends_on_the_seed():
    expected = run_search(Search([DEEPFM, FM], "rmse", seed=1), 10)
    stored = [Trial(*values) for values in json.loads(json.dumps(expected[:7]))]
    assert run_search(Search([DEEPFM, FM], "rmse", seed=1), 10, trials=stored) == expected
    assert run_search(Search([DEEPFM, FM], "rmse", seed=2), 10) != expected


def test_diverged_trials_rank_last_and_a_diverged_model_is_dropped():
    def compute_rmse_or_diverge(options):
        return None if options["model"] == "deepfm" or options["learning_rate"] > 0.02 else 1.0

    search = Search([DEEPFM, FM], "rmse", seed=0)
    trials = run_search(search, 12, compute_rmse_or_diverge)
    assert {trial.options["model"] for trial in trials[1:]} == {"fm"}
    finished, diverged = ([i for i, trial in enumerate(trials) if bool(trial.metrics) == value] for value in (1, 0))
    assert len(diverged) > 1
    assert search.rank_trials(trials) == finished + diverged


def test_search_fails_if_every_model_diverges():
    with pytest.raises(Diverged, match="every model diverged"):
        run_search(Search([DEEPFM, FM], "rmse", seed=0), 3, lambda _: None)
