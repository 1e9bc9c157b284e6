"""All options: those of the configuration's sections, and those that are not stored. `--help` imports this module."""

import inspect
import shlex
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from fmzoo.core.config import SECTION_TYPES
from fmzoo.core.errors import suggest_closest_name
from fmzoo.core.options import (
    COLUMNS_GROUP,
    CONFIG_GROUP,
    GENERAL_GROUP,
    RETRAINING_GROUP,
    NameTuple,
    Option,
    Scope,
    list_settings,
)
from fmzoo.core.schema import FeatureType

Function = TypeVar("Function", bound=Callable[..., Any])

# Each assigns a feature type to the columns that it names.
FEATURE_TYPE_OPTIONS: dict[FeatureType, Option] = {
    "categorical": Option("categorical", COLUMNS_GROUP, "columns of ids or categories", value_type=NameTuple),
    "numeric": Option("numeric", COLUMNS_GROUP, "columns of quantities", value_type=NameTuple),
    "multi": Option("multi", COLUMNS_GROUP, "columns of lists, such as a|b", value_type=NameTuple),
    "sequence": Option(
        "sequence", COLUMNS_GROUP, "columns of a user's earlier items, oldest first, such as a|b", value_type=NameTuple
    ),
    "text": Option("text", COLUMNS_GROUP, "columns of free text, such as titles", value_type=NameTuple),
    "vector": Option("vector", COLUMNS_GROUP, "columns of pretrained vectors, such as 0.5|-1.25", value_type=NameTuple),
    "datetime": Option("date", COLUMNS_GROUP, "columns of dates, with or without a time", value_type=NameTuple),
    "ignore": Option("ignore", COLUMNS_GROUP, "columns to leave out", value_type=NameTuple),
}
# These apply to one call, and are not stored.
CALL_OPTIONS = [
    Option("valid", GENERAL_GROUP, "validation rows (default: up to a tenth is held out)", "FILE", is_repeated=True),
    Option("beam_args", GENERAL_GROUP, "Beam's options, as in --beam-args='--a=1 --b'", "ARGS", parse=shlex.split),
    Option("pipeline_root", GENERAL_GROUP, "where the artifacts go, for a cluster or Beam's remote workers", "URI"),
    Option("verbose", GENERAL_GROUP, "show the frameworks' logs", value_type=bool),
    Option("config", CONFIG_GROUP, "a file of settings, such as a run's fmzoo.yaml; other options override it", "YAML"),
    Option("warm_start", RETRAINING_GROUP, "continue from the last pushed model", value_type=bool),
    Option("reset", RETRAINING_GROUP, "inherit nothing from that model, and do not compare with it", value_type=bool),
    Option("force", RETRAINING_GROUP, "push the model even if it fails the gate", value_type=bool),
    Option(
        "serving_folder",
        RETRAINING_GROUP,
        "where versions are pushed (default: `serving` under OUT or the root)",
        "URI",
    ),
    Option("keep_versions", RETRAINING_GROUP, "after a push, delete all but the latest N versions", value_type=int),
]
OPTIONS = {
    option.name: option
    for option in [
        *FEATURE_TYPE_OPTIONS.values(),
        *(setting.option for section in SECTION_TYPES.values() for setting in list_settings(section) if setting.option),
        *CALL_OPTIONS,
    ]
}


def select_options(scope: Scope) -> dict[str, Option]:
    """Returns, by keyword, the options that a call of `scope` accepts."""
    return {name: option for name, option in OPTIONS.items() if option.group.scope <= scope}


def accept_options(scope: Scope) -> Callable[[Function], Function]:
    """Returns a decorator for a function whose `**options` are those of `scope`.

    The decorated function lists them in its signature and docstring, and raises a `TypeError` for any other keyword.
    """
    options = select_options(scope).values()

    def wrap_function(function: Function) -> Function:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        parameters += [
            inspect.Parameter(
                option.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=False if option.value_type is bool and not option.is_stored else None,
            )
            for option in options
        ]
        signature = signature.replace(parameters=parameters)

        @wraps(function)
        def call_function(*arguments: Any, **keywords: Any) -> Any:
            for name in keywords.keys() - signature.parameters.keys():
                hint = suggest_closest_name(name, signature.parameters)
                raise TypeError(f"there is no option {name!r}; {hint}see the docs")
            return function(*arguments, **keywords)

        descriptions = [f"    {option.name}: {option.help}" for option in options]
        call_function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keyword Args:", *descriptions])
        call_function.__signature__ = signature  # type: ignore[attr-defined]
        return cast(Function, call_function)

    return wrap_function
