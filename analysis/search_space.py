"""The search space of `fmzoo tune`: offsets from the hyperparameters that a model's default run chose.

Relative offsets mean the same for every model and data set, so one model's trials inform the others'.
"""

import math
from collections.abc import Mapping
from typing import Any

from fmzoo.core.config import MAX_DEPTH, MAX_HIDDEN_UNITS, MIN_TEMPERATURE, ModelConfig

Options = dict[str, Any]  # Keywords of `fmzoo.train`, in JSON types. "model" is always among them.

DEFAULT_TRIAL_COUNT = 30
MAX_TEMPERATURE = 10
MAX_TABLE_ELEMENTS = 2**27  # The dimension does not grow beyond this size of the embedding table.

# By parameter: the options that it changes, and its range. `layers` and `depth` are added to a count, and the others
# are base-2 logarithms of a factor. A range of integers has only integers.
PARAMETERS: dict[str, tuple[tuple[str, ...], float, float]] = {
    "dim": (("dim",), -2, 2),
    "width": (("hidden",), -1, 2),
    "layers": (("hidden",), -1, 1),
    "depth": (("depth",), -1, 1),
    "learning_rate": (("learning_rate",), -2.0, 2.0),
    "regularization": (("prior_precision", "l2"), -2.0, 2.0),
    "epochs": (("max_epochs", "epochs"), -1, 1),
    "temperature": (("temperature",), -0.5, 0.5),
}
SEARCHED_OPTIONS = frozenset(name for names, _, _ in PARAMETERS.values() for name in names)


def list_parameter_ranges(options: Options) -> dict[str, tuple[float, float]]:
    """Returns the range of each parameter that changes the learning rate, or one of `options`."""
    keywords = {"learning_rate", *filter(options.get, options)}
    return {name: (low, high) for name, (names, low, high) in PARAMETERS.items() if keywords.intersection(names)}


def apply_offsets(center: Options, offsets: Mapping[str, float], vocabulary_size: int, field_count: int) -> Options:
    """Returns the options of `center` moved by `offsets`, and clipped to the model's limits.

    Args:
        center: A trial's options. Without a learning rate, that of training's default applies.
        offsets: A value for each of `list_parameter_ranges(center)`. Any others are ignored.
        vocabulary_size: The number of rows of the embedding table.
        field_count: The number of fields, which limits the default learning rate.
    """
    spec, options = ModelConfig(center["model"]).spec, dict(center)
    options.setdefault("learning_rate", min(spec.training_defaults.learning_rate, 1 / field_count))

    def scale_option(name: str, parameter: str, low: float = 0, high: float = math.inf) -> None:
        if (value := options.get(name)) and (offset := offsets[parameter]):
            scaled = float(f"{value * 2**offset:.3g}") if isinstance(offset, float) else round(value * 2**offset)
            options[name] = min(max(scaled, low), high)

    max_dim = min(spec.max_dim, MAX_TABLE_ELEMENTS // vocabulary_size)
    scale_option("dim", "dim", 1, max(max_dim, center.get("dim", 1)))
    scale_option("learning_rate", "learning_rate")
    scale_option("prior_precision", "regularization")
    scale_option("l2", "regularization")
    scale_option("max_epochs", "epochs", 1)
    scale_option("epochs", "epochs", 1)
    scale_option("temperature", "temperature", MIN_TEMPERATURE, MAX_TEMPERATURE)
    if hidden := center.get("hidden"):
        widths = [*hidden, hidden[-1]][: max(len(hidden) + int(offsets["layers"]), 1)]
        options["hidden"] = [min(max(round(width * 2 ** offsets["width"]), 1), MAX_HIDDEN_UNITS) for width in widths]
    if depth := center.get("depth"):
        options["depth"] = min(max(depth + offsets["depth"], 1), MAX_DEPTH)
    return options
