"""How an option is declared. One declaration yields its flag, its Python keyword and its key in `fmzoo.yaml`."""

import csv
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin

NameTuple = tuple[str, ...]


class Scope(IntEnum):
    """Which calls accept an option. A call also accepts the options of the scopes below its own."""

    READING = 1  # Every call that reads a table.
    DATA = 2  # Every call that fits a model.
    TRAIN = 3  # `train` and `compile`.


class OptionGroup(NamedTuple):
    """Options that have one scope and one heading in `--help`. A `title` of None is the default heading."""

    title: str | None
    scope: Scope


CONFIG_GROUP = OptionGroup(None, Scope.READING)
GENERAL_GROUP = OptionGroup(None, Scope.DATA)
READING_GROUP = OptionGroup("reading", Scope.READING)
COLUMNS_GROUP = OptionGroup("columns (types are inferred unless given)", Scope.DATA)
MODEL_GROUP = OptionGroup("model", Scope.TRAIN)
TRAINING_GROUP = OptionGroup("training (chosen from the data unless given)", Scope.TRAIN)
RETRAINING_GROUP = OptionGroup("retraining", Scope.TRAIN)
HELP_ORDER = [GENERAL_GROUP, CONFIG_GROUP, READING_GROUP, COLUMNS_GROUP, MODEL_GROUP, TRAINING_GROUP, RETRAINING_GROUP]


@dataclass(frozen=True)
class Option:
    """A Python keyword and its command-line flag.

    Attributes:
        name: The keyword. The flag has hyphens in place of its underscores.
        group: Its heading in `--help`, and the calls that accept it.
        help: Its description in `--help` and in the docstrings of those calls.
        metavar: The placeholder for its value in `--help`. Without one, a `Literal` type gives the flag's choices.
        value_type: The type of its value, from which the flag's parser follows.
        parse: Parses the flag's text, if `value_type` does not say how.
        is_repeated: Whether the flag is repeated, once for each value.
        is_stored: Whether a file or the last version can set it too, so that a boolean flag needs a `--no-` form.
    """

    name: str
    group: OptionGroup
    help: str
    metavar: str | None = None
    value_type: Any = str
    parse: Callable[[str], Any] | None = None
    is_repeated: bool = False
    is_stored: bool = False


@dataclass(frozen=True)
class Setting:
    """A field of a configuration section.

    Attributes:
        key: Its name in stored files, which does not change with `attribute`.
        option: The option that sets it, or None if only a file or inference does.
        minimum: The lowest valid value, if it is a number with a valid range.
        maximum: The highest valid value.
        attribute: Its name in the section's dataclass.
        value_type: Its annotation, without `| None`.
    """

    key: str
    option: Option | None = None
    minimum: float | None = None
    maximum: float = math.inf
    attribute: str = ""
    value_type: Any = None


def declare_setting(key: str, default: Any = None) -> Any:
    """Returns a dataclass field that is stored under `key`, and has no flag or keyword.

    `default` is a value, `dict` for an empty dictionary, or `dataclasses.MISSING` for a required field.
    """
    return _create_field(Setting(key), default)


def declare_option(
    key: str,
    group: OptionGroup,
    help: str,
    *,
    default: Any = None,
    name: str | None = None,
    metavar: str | None = None,
    minimum: float | None = None,
    maximum: float = math.inf,
    is_repeated: bool = False,
) -> Any:
    """Returns a dataclass field that is stored under `key`, and that a flag and a keyword set.

    `name` is the keyword, if it differs from `key`. `Option` and `Setting` describe the other arguments.

    Example:
        >>> @dataclass
        ... class Section:
        ...     rate: float | None = declare_option("dropout", TRAINING_GROUP, "the dropout rate", minimum=0, maximum=1)
        >>> [(setting.attribute, setting.option.name, setting.value_type) for setting in list_settings(Section)]
        [('rate', 'dropout', <class 'float'>)]
    """
    option = Option(name or key, group, help, metavar, is_repeated=is_repeated, is_stored=True)
    return _create_field(Setting(key, option, minimum, maximum), default)


def list_settings(section: Any) -> list[Setting]:
    """Returns the settings of a dataclass or of its instance, in the order in which they are stored."""
    settings = []
    for section_field in fields(section):
        setting, value_type = section_field.metadata["setting"], _strip_optional(section_field.type)
        option = setting.option and replace(setting.option, value_type=value_type)
        settings.append(replace(setting, option=option, attribute=section_field.name, value_type=value_type))
    return settings


def parse_names(text: str) -> list[str]:
    """Splits `text` as a CSV line, and returns the stripped names that are not empty."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), []) if name.strip()]


def join_names(names: Iterable[str]) -> str:
    """Returns the line that `parse_names` splits into `names`."""
    return ",".join('"' + name.replace('"', '""') + '"' if re.search('[",]', name) else name for name in names)


def validate_ranges(section: Any) -> None:
    """Calls `validate_range` for each setting of the dataclass instance `section` that declares a minimum."""
    for setting in list_settings(section):
        if setting.minimum is not None:
            validate_range(setting.key, getattr(section, setting.attribute), setting.minimum, setting.maximum)


def validate_range(name: str, value: float | None, minimum: float, maximum: float = math.inf) -> None:
    """Raises a `ValueError` that names `name`, unless `value` is None or a finite number in the inclusive range."""
    if value is not None and not (math.isfinite(value) and minimum <= value <= maximum):
        expected = f"at least {minimum}" if maximum == math.inf else f"between {minimum} and {maximum}"
        raise ValueError(f"{name} must be {expected}, not {value}")


def _create_field(setting: Setting, default: Any) -> Any:
    """Returns a dataclass field that carries `setting`."""
    metadata = {"setting": setting, "alias": setting.key}  # pydantic parses a field from the key in `alias`.
    if default is dict:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def _strip_optional(annotation: Any) -> Any:
    """Returns `T` for `T | None`, and any other annotation unchanged."""
    if get_origin(annotation) not in (Union, UnionType):
        return annotation
    [value_type] = set(get_args(annotation)) - {NoneType}
    return value_type
