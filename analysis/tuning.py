"""`Search`: proposes the trials of `fmzoo tune`, with Optuna's tree-structured Parzen estimator (TPE)."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from fmzoo.analysis.search_space import Options, apply_offsets, list_parameter_ranges
from fmzoo.core.errors import Diverged
from fmzoo.core.tasks import get_metric

RANDOM_TRIAL_COUNT = 3  # After the initial trials, and before TPE has enough observations.


class Trial(NamedTuple):
    """A finished training run.

    Attributes:
        offsets: Its point in the search space; empty for an initial trial, which is its model's origin.
        options: The keywords of `fmzoo.train` that repeat it.
        metrics: On the validation rows; empty if the loss diverged.
        seconds: Its duration.
    """

    offsets: dict[str, float]
    options: Options
    metrics: dict[str, float]
    seconds: float


@dataclass(frozen=True)
class Search:
    """The rule that chooses each trial. It has no state, so a resumed search continues exactly as it would have.

    Attributes:
        initial_options: Those of the first trials, one for each model. The later trials vary what these chose.
        metric: The name of the objective.
        seed: Of the sampler.
    """

    initial_options: Sequence[Options]
    metric: str
    seed: int

    def propose_trial(
        self, trials: Sequence[Trial], vocabulary_size: int, field_count: int
    ) -> tuple[dict[str, float], Options]:
        """Returns the offsets and the options of the trial that follows `trials`. The sizes are for `apply_offsets`.

        Raises:
            Diverged: If all initial trials have diverged.
        """
        initial_count = len(self.initial_options)
        if len(trials) < initial_count:
            return {}, self.initial_options[len(trials)]
        centers = {trial.options["model"]: trial.options for trial in trials[:initial_count] if trial.metrics}
        if not centers:
            raise Diverged("every model diverged; look for extreme values in the data")
        distributions: dict[str, BaseDistribution] = {
            name: IntDistribution(low, int(high)) if isinstance(low, int) else FloatDistribution(low, high)
            for center in centers.values()
            for name, (low, high) in list_parameter_ranges(center).items()
        }
        origin = dict.fromkeys(distributions, 0)
        distributions["model"] = CategoricalDistribution(list(centers))
        observations = [
            optuna.trial.create_trial(
                params=origin | trial.offsets | {"model": trial.options["model"]},
                distributions=distributions,
                value=self._compute_cost(trial),
            )
            for trial in trials
            if trial.options["model"] in centers
        ]
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=len(centers) + RANDOM_TRIAL_COUNT, seed=hash((self.seed, len(trials))) % 2**32
        )
        with _silence_optuna():
            study = optuna.create_study(sampler=sampler)
            study.add_trials(observations)
            offsets: dict[str, Any] = study.ask(distributions).params
        center = centers[offsets.pop("model")]
        return offsets, apply_offsets(center, offsets, vocabulary_size, field_count)

    def rank_trials(self, trials: Sequence[Trial]) -> list[int]:
        """Returns the indices of `trials`, the best first and the diverged last. In a tie, the earlier one is first."""
        return sorted(range(len(trials)), key=lambda index: self._compute_cost(trials[index]))

    def _compute_cost(self, trial: Trial) -> float:
        """A diverged trial has an infinite cost, so that TPE avoids its neighborhood."""
        return -get_metric(self.metric).direction * trial.metrics[self.metric] if trial.metrics else math.inf


@contextmanager
def _silence_optuna() -> Iterator[None]:
    """Optuna has its own handler on stderr, where it would announce each new study."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
