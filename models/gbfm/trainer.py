"""GBFM's training function for the model registry."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

from fmzoo.core.config import ModelConfig
from fmzoo.core.errors import escape_unprintable
from fmzoo.core.fit_report import FitReport
from fmzoo.models.gbfm.boosting import BoostingResult, describe_steps, fit_gbfm
from fmzoo.models.training.trainer import FitResult, TrainingInputs, WarmStart


def fit_boosted_model(config: ModelConfig, inputs: TrainingInputs) -> BoostingResult:
    """Runs `fit_gbfm` with the settings of `config` on both splits of `inputs`, which it loads into memory."""
    train, valid = inputs.loaded_splits
    return fit_gbfm(train, valid, **inputs.model_arguments, **config.settings, training=inputs.training)


def train_by_boosting(
    config: ModelConfig, inputs: TrainingInputs, warm_start: WarmStart | None, log_dir: str | None
) -> FitResult:
    """The `Trainer` of GBFM. It ignores `warm_start` and `log_dir`, and so writes no TensorBoard logs."""
    result = fit_boosted_model(config, inputs)
    steps = describe_steps(result.steps, [field.name for field in inputs.schema.fields])
    description, details = "no pair improved the validation loss, so the model is linear", {}
    if pairs := _summarize_pairs(steps):
        description = f"{len(pairs)} of the pairs kept, {'and refitted together' if result.refitted else 'as boosted'}"
        headers = ["", "steps", "validation loss removed"]
        details["Pairs"] = tabulate(pairs, headers, "plain", floatfmt=".4f").splitlines()
    summary = {"rows": len(inputs.train), "steps": steps, "refitted": result.refitted}
    curves = {"validation": [step.loss for step in result.steps]}
    return FitResult(result.model, FitReport(summary, description, "step", curves, details=details))


def _summarize_pairs(steps: Sequence[Mapping[str, Any]]) -> list[tuple[str, int, float]]:
    """Returns each selected pair's name, number of steps and total validation gain."""
    gains = defaultdict(list)
    for step in steps:
        if step["kept"]:
            gains[" x ".join(map(escape_unprintable, step["pair"]))].append(step["gain"])
    return [(pair, len(pair_gains), sum(pair_gains)) for pair, pair_gains in gains.items()]
