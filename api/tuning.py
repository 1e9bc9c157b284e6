"""`fmzoo.tune`: a resumable hyperparameter search on data that is encoded once."""

import gc
import json
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fmzoo.analysis.search_space import DEFAULT_TRIAL_COUNT, SEARCHED_OPTIONS, Options
from fmzoo.analysis.tuning import Search, Trial
from fmzoo.core.config import ModelConfig, TrainingConfig
from fmzoo.core.errors import Diverged, InputError, format_option
from fmzoo.core.options import Scope, list_settings
from fmzoo.core.tasks import get_metric, get_task
from fmzoo.option_registry import accept_options
from fmzoo.option_validation import validate_minimum
from fmzoo.options import Names, build_config, to_string_list
from fmzoo.pipeline.config import Config
from fmzoo.run_context import find_incompatibility, open_run_context, select_task_model
from fmzoo.tables.sources import Sources, to_absolute_path
from fmzoo.tuning_history import HISTORY_FILE, compute_fingerprint, read_trials, write_atomically, write_trials
from fmzoo.workflows import BEST_CONFIG_FILE

if TYPE_CHECKING:
    import pandas as pd

    from fmzoo.pipeline.encoded_dataset import EncodedDataset

# The zoo's other models are much slower to train, or are rarely the best.
DEFAULT_MODELS = ("deepfm", "fm", "dcnv2", "finalmlp")


@dataclass(frozen=True)
class TuningResult:
    """The result of `fmzoo.tune`.

    Attributes:
        config_file: The `config` with which `fmzoo.train` repeats the best trial.
        options: That trial's model and hyperparameters, as keywords of `fmzoo.train`.
        metrics: Its validation metrics.
        trials: A row for each trial, the best first, with its validation metrics, `seconds` and options. The index is
            the trial's number, and 1 is the default configuration. A diverged trial's metrics are NaN.
    """

    config_file: Path
    options: dict[str, Any]
    metrics: dict[str, float]
    trials: "pd.DataFrame" = field(repr=False)


@accept_options(Scope.DATA)
def tune(
    data: Sources,
    *,
    out: str | os.PathLike[str],
    trials: int = DEFAULT_TRIAL_COUNT,
    timeout: float | None = None,
    models: Names = (),
    restart: bool = False,
    **options: Any,
) -> TuningResult:
    """Searches for the model and the hyperparameters with the best main metric on the validation rows. Pushes nothing.

    The first trial is the default configuration, or that of `config`. Each trial is saved as it ends, and another call
    with the same data and options resumes the search.

    Args:
        data: A file, a directory or a DataFrame, or a list of them.
        out: A local directory for the trials, `tuning.json`, and the best one's configuration, `best.yaml`.
        trials: The total number of trials, including those of earlier calls.
        timeout: The number of seconds after which this call starts no further trial. The first trial always runs.
        models: The models' names; by default deepfm, fm, dcnv2 and finalmlp, or in retrieval twotower.
        restart: Whether to discard the trials in `out`.
        **options: The options of `train` that describe the data, such as `label="click"`.

    Raises:
        InputError: If the data or an option is invalid, or differs from that of the trials in `out`.
        Diverged: If every model diverges.
        TypeError: If a keyword is not an option.

    Example:
        ```python
        result = fmzoo.tune("clicks.csv", label="click", out="runs/clicks", timeout=600)
        run = fmzoo.train("clicks.csv", config=result.config_file, out="runs/clicks")
        ```
    """
    validate_minimum("trials", trials, 1)
    validate_minimum("timeout", timeout, 0)
    config_file = Path(out).expanduser() / BEST_CONFIG_FILE
    if options.get("config") and to_absolute_path(options["config"]) == to_absolute_path(config_file):
        raise InputError(f"{config_file} is the {format_option('config')}, and would be overwritten; give a copy of it")
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    requested_models = [build_config({"model": name}).model for name in to_string_list(models)]
    with open_run_context(data, out, options, use_default_model=True) as context:
        config, (output_directory, _) = context.config, context.get_directories()
        task, history_file = get_task(config.data.task), output_directory / HISTORY_FILE
        first_model = build_config(options, {"name": task.default_model}).model
        search = Search(
            _list_initial_options(config, first_model, requested_models), task.main_metric, config.training.seed
        )
        fingerprint = compute_fingerprint(context, search)
        history = [] if restart else read_trials(history_file, fingerprint)
        if history:
            print(f"Resuming after trial {len(history)}", file=sys.stderr)

        def has_budget() -> bool:
            return len(history) < trials and (not history or time.monotonic() < deadline)

        def write_best_config() -> None:
            if history and (best := history[search.rank_trials(history)[0]]).metrics:
                write_atomically(config_file, _apply_options(config, best.options).to_yaml())

        write_best_config()  # `compare` writes the same file.
        if has_budget():
            from fmzoo.pipeline.local_runner import encode_locally

            with encode_locally(context) as dataset:
                while has_budget():
                    proposal = search.propose_trial(history, dataset.inputs.vocabulary_size, len(config.data.fields))
                    history.append(_run_trial(dataset, config, *proposal))
                    write_trials(history_file, fingerprint, history)
                    write_best_config()
                    print(_describe_last_trial(history, search, trials), file=sys.stderr, flush=True)
    return _build_result(history, search, config_file)


def _list_initial_options(config: Config, first_model: ModelConfig, requested: Sequence[ModelConfig]) -> list[Options]:
    """Returns each model's default options. `first_model` comes first, with its settings and those of `config`.

    Raises:
        InputError: If one of `requested`, or without any `first_model`, does not accept the columns.
    """
    task = get_task(config.data.task)
    first_model = select_task_model(first_model, task)
    models = [select_task_model(model, task) for model in requested] or [first_model]
    for model in models:
        if message := find_incompatibility(model, config.data):
            raise InputError(message)
    if not requested:
        models += [model for model in map(ModelConfig, DEFAULT_MODELS) if not find_incompatibility(model, config.data)]
    options = {model.name: _to_options(ModelConfig(model.name).fill_defaults()) for model in models}
    if first_model.name not in options:
        return list(options.values())
    del options[first_model.name]
    training = {name: value for name, value in _to_options(config.training).items() if name in SEARCHED_OPTIONS}
    return [_to_options(first_model.fill_defaults()) | training, *options.values()]


def _to_options(section: ModelConfig | TrainingConfig) -> Options:
    """Returns the settings of `section` that are not None, by keyword and in JSON types."""
    values = {keyword: getattr(section, attribute) for keyword, attribute in _list_keywords(section)}
    return json.loads(json.dumps({keyword: value for keyword, value in values.items() if value is not None}))


def _apply_options(config: Config, options: Options) -> Config:
    """Returns `config` with `options` in place of its model and of all hyperparameters that the search varies."""
    values = dict.fromkeys(SEARCHED_OPTIONS) | options

    def select_settings(section: ModelConfig | TrainingConfig) -> dict[str, Any]:
        settings = {attribute: values[keyword] for keyword, attribute in _list_keywords(section) if keyword in values}
        return {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}

    model = ModelConfig(**select_settings(config.model))
    return config.model_copy(
        update={"model": model, "training": replace(config.training, **select_settings(config.training))}
    )


def _list_keywords(section: ModelConfig | TrainingConfig) -> Iterator[tuple[str, str]]:
    """Yields the keyword and the attribute of each option of `section`."""
    return ((setting.option.name, setting.attribute) for setting in list_settings(section) if setting.option)


def _run_trial(dataset: "EncodedDataset", config: Config, offsets: dict[str, float], options: Options) -> Trial:
    """Trains with `options`, and completes them with the hyperparameters that training chose.

    Raises:
        InputError: If the main metric is undefined on the validation rows.
    """
    from fmzoo.analysis.comparison import compute_validation_metrics

    gc.collect()  # The previous model has reference cycles, which keep its embedding table in memory.
    config, start_time = _apply_options(config, options), time.perf_counter()
    dataset.inputs = replace(dataset.inputs, training=config.training)
    try:
        result = dataset.train_model(config.model)
    except Diverged:
        return Trial(offsets, options, {}, time.perf_counter() - start_time)
    metrics = compute_validation_metrics(result.model, dataset.inputs, dataset.prediction_ranges)
    if math.isnan(metrics[name := get_task(config.data.task).main_metric]):
        raise InputError(
            f"the {get_metric(name).title} is undefined on the {metrics['rows']:,} validation rows, so trials cannot "
            f"be compared; give more data, or other rows in {format_option('valid')}"
        )
    return Trial(offsets, options | result.report.hyperparameters, metrics, time.perf_counter() - start_time)


def _describe_last_trial(history: Sequence[Trial], search: Search, trial_count: int) -> str:
    trial, best_index = history[-1], search.rank_trials(history)[0]
    outcome = f"{get_metric(search.metric).title} {trial.metrics[search.metric]:.4f}" if trial.metrics else "diverged"
    remark = ", the best so far" if trial.metrics and best_index == len(history) - 1 else ""
    return f"Trial {len(history)} of {trial_count}: {trial.options['model']}, {trial.seconds:.1f} s, {outcome}{remark}"


def _build_result(history: Sequence[Trial], search: Search, config_file: Path) -> TuningResult:
    """Ranks the trials of `history`, or raises `Diverged` if none has metrics."""
    import pandas as pd

    ranking = search.rank_trials(history)
    if not (best := history[ranking[0]]).metrics:
        raise Diverged("every trial diverged; look for extreme values in the data")
    rows = [trial.metrics | {"seconds": trial.seconds} | trial.options for trial in map(history.__getitem__, ranking)]
    table = pd.DataFrame(rows, pd.Index(ranking, name="trial") + 1).drop(columns="rows")
    return TuningResult(config_file, best.options, best.metrics, table)
