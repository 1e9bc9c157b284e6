"""Builds a `Config` from a call's options, its configuration file and the previous model's settings."""

import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fmzoo.core.config import ALTERNATIVE_OPTIONS, SECTION_TYPES, ReadingConfig, SideTable
from fmzoo.core.errors import InputError, format_option, quote_value, suggest_closest_name
from fmzoo.core.options import NameTuple, join_names, list_settings, parse_names
from fmzoo.core.registry import MODEL_SPECS, find_model_spec
from fmzoo.core.schema import FeatureType
from fmzoo.option_registry import FEATURE_TYPE_OPTIONS
from fmzoo.pipeline.config import Config, read_sections
from fmzoo.serving.versions import normalize_location
from fmzoo.tables.sources import is_path, to_absolute_path, to_source_list

Names = str | Sequence[str]
Section = dict[str, Any]  # Not yet validated, by stored key.


def build_config(options: Mapping[str, Any], previous_model: Mapping[str, Any] | None = None) -> Config:
    """Merges three sources of settings: `options` override the file `options["config"]`, and it the previous model.

    Args:
        options: The call's keywords. One that is None overrides nothing.
        previous_model: The section `model` of the last pushed version. It applies unless another model is named.

    Raises:
        InputError: If the file cannot be read, or a setting is invalid.
    """
    sections, overrides = _load_sections(options), _group_options_by_section(options)
    sections["model"] = _inherit_model_section(sections.get("model", {}), overrides["model"], previous_model)
    sections["data"] = _inherit_data_section(sections.get("data", {}), overrides["data"], options)
    for names in ALTERNATIVE_OPTIONS:  # An option also replaces the file's alternative to it.
        if overrides["training"].keys() & names:
            sections["training"] = _drop_keys(sections.get("training", {}), *names)
    return Config.parse(sections | {name: sections.get(name, {}) | values for name, values in overrides.items()})


def build_reading_config(options: Mapping[str, Any]) -> ReadingConfig:
    """Returns the section `reading` as `build_config` would, for a call that needs no label."""
    reading = _load_sections(options)["reading"] | _group_options_by_section(options)["reading"]
    return Config.parse({"data": {}, "reading": reading}).reading


def get_side_frames(options: Mapping[str, Any]) -> list[Any]:
    """Returns the side tables in `options["join"]` that are DataFrames, which a configuration cannot hold."""
    return [source for source in to_source_list(options.get("join")) if not is_path(source)]


def to_string_list(names: Names | None) -> list[str]:
    """Converts one name, any sequence of names, "" or None to a list of strings."""
    if isinstance(names, str):
        return [names] if names else []
    return [] if names is None else list(map(str, names))


def _load_sections(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the sections of the file `options["config"]`, if there is one, with the side tables resolved."""
    path = normalize_location(options["config"]) if options.get("config") else None
    sections = read_sections(path) if path else {}
    reading = sections.setdefault("reading", {})
    for name, section_type in SECTION_TYPES.items():
        _wrap_single_names(sections.get(name, {}), section_type)
    side_tables = _normalize_side_tables(reading.get("join", []), path)
    if options.get("join") is not None and (sources := to_source_list(options["join"])):
        # The option replaces the file's side tables, but one with the same file name keeps the file's settings.
        by_file_name = {Path(str(table.get("file"))).name: table for table in side_tables if isinstance(table, dict)}
        side_tables = [
            by_file_name.get(Path(source).name, {}) | {"file": to_absolute_path(source)}
            for source in sources
            if is_path(source)
        ]
    reading["join"] = side_tables
    return sections


def _normalize_side_tables(entries: Any, config_path: str | None) -> list[Any]:
    """Expands the shorthands of a file's `join`, and resolves relative paths against that file's directory."""
    entries = entries if isinstance(entries, list) else [entries]
    side_tables = [{"file": entry} if isinstance(entry, str) else entry for entry in entries]
    for table in side_tables:
        if isinstance(table, dict):  # `Config.parse` reports any other type.
            _wrap_single_names(table, SideTable)
            if config_path and isinstance(table.get("file"), str):
                table["file"] = to_absolute_path(table["file"], posixpath.dirname(config_path))
    return side_tables


def _wrap_single_names(section: Section, section_type: type) -> None:
    """Turns `key: id` into `key: [id]`, in place, for each setting that is a list of names."""
    for setting in list_settings(section_type):
        if setting.value_type == NameTuple and isinstance(section.get(setting.key), str):
            section[setting.key] = to_string_list(section[setting.key])


def _group_options_by_section(options: Mapping[str, Any]) -> dict[str, Section]:
    """Returns the stored options that are set, by section and key."""
    values = {**options, "join": None}  # `_load_sections` resolves the side tables.
    if values.get("positive") is not None:
        values["positive"] = str(values["positive"])  # It may be 1 or True.
    if isinstance(values.get("label"), (list, tuple)):
        values["label"] = join_names(to_string_list(values["label"]))
    sections: dict[str, Section] = {name: {} for name in SECTION_TYPES}
    for name, section_type in SECTION_TYPES.items():
        for setting in list_settings(section_type):
            value = values.get(setting.option.name) if setting.option else None
            if setting.value_type == NameTuple:
                value = to_string_list(value) or None
            if value is not None:
                sections[name][setting.key] = value
    return sections


def _inherit_model_section(section: Section, overrides: Section, previous_model: Mapping[str, Any] | None) -> Section:
    """Returns the settings of the file's `section` and of `previous_model` that apply to the chosen model."""
    name = overrides.get("name")
    spec = find_model_spec(name or "")
    if name and not spec and (hint := suggest_closest_name(name, MODEL_SPECS)):
        raise InputError(f"there is no model {quote_value(name)}; {hint}choose from {', '.join(MODEL_SPECS)}")
    if previous_model and (name or section.get("name")) in (None, previous_model["name"]):
        section = {**previous_model, **section}
    if spec and section.get("name") != name:
        section = {key: value for key, value in section.items() if key in spec.settings}
    return section


def _inherit_data_section(section: Section, overrides: Section, options: Mapping[str, Any]) -> Section:
    """Returns the file's `section` without the settings that `overrides` invalidate, and with the options' types."""
    label = str(overrides.get("label", ""))
    label_names = [label] if label == section.get("label") else parse_names(label) or [label]
    new_values = overrides | ({"label": label_names[0]} if "label" in overrides else {})
    if any(new_values.get(key, section[key]) != section[key] for key in ("label", "task") if key in section):
        section = _drop_keys(section, "task", "positive", "negative", "classes")
    if "label" in overrides and label_names[1:] != list(section.get("other_labels", label_names[1:])):
        section = _drop_keys(section, "other_labels", "label_parents")
    if overrides.get("time") or overrides.get("split") == "random":
        section = _drop_keys(section, "time", "split")
    for group in ("user", "item"):  # The first column that an option names is the key.
        if names := overrides.get(group):
            section = section | {f"{group}_key": names[0]}
    features = section.get("features") or {}
    if isinstance(features, dict):  # `Config.parse` reports any other type.
        features = _drop_keys(features, label, *label_names, overrides.get("weight"))
        features |= _collect_feature_types(options)
    return section | {"features": features}


def _drop_keys(section: Section, *keys: str | None) -> Section:
    return {key: value for key, value in section.items() if key not in keys}


def _collect_feature_types(options: Mapping[str, Any]) -> dict[str, FeatureType]:
    """Returns the feature type of each column that an option such as `categorical` names."""
    feature_types: dict[str, FeatureType] = {}
    for feature_type, option in FEATURE_TYPE_OPTIONS.items():
        for column in to_string_list(options.get(option.name)):
            if feature_types.setdefault(column, feature_type) != feature_type:
                first_option = FEATURE_TYPE_OPTIONS[feature_types[column]]
                raise InputError(
                    f"{quote_value(column)} is named in both {format_option(first_option.name)} and "
                    f"{format_option(option.name)}; choose one"
                )
    return feature_types
