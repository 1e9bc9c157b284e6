import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmzoo.core.config import ModelConfig, ReadingConfig, SideTable, TrainingConfig
from fmzoo.core.errors import InputError
from fmzoo.core.schema import FeatureSchema
from fmzoo.options import build_config
from fmzoo.pipeline.compatibility import merge_previous_schema
from fmzoo.pipeline.config import Config
from fmzoo.serving.metadata import format_schema, parse_schema, serialize_config
from fmzoo.tables.sources import open_table

CONFIG_YAML = """
data: {label: y, task: binary, positive: 1, features: {a: whole}}
model: {name: deepfm, dim: 8, hidden: [4]}"""
STORED_KEYS = {
    "data": [
        *("label", "task", "positive", "negative", "features", "item"),
        *("user", "item_key", "user_key", "group", "weight", "time", "split"),
        *("classes", "other_labels", "label_parents", "history", "sequence_lengths"),
        *("separators", "slots", "vector_lengths", "date_order", "decimal", "time_zones"),
        *("ids", "aliases", "retired", "vocabulary", "buckets", "include_seen", "weights_only"),
    ],
    "reading": ["columns", "encoding", "date_order", "decimal", "join"],
    "model": ["name", "dim", "hidden", "depth", "experts", "selector", "target_statistics"],
    "training": [
        "l2",
        "prior_precision",
        "epochs",
        "max_epochs",
        "batch_size",
        "learning_rate",
        "temperature",
        "refit",
        "seed",
    ],
    "gate": ["min_auc", "max_rmse", "max_log_loss", "min_ndcg"],
}


def load_config(path=None, **options):
    return build_config({"config": path, **options})


def test_stored_keys_keep_their_names_and_order():
    config = Config(data=FeatureSchema("y"), reading=ReadingConfig(join=(SideTable("a.csv", ("a",), "utf-8", ("a",)),)))
    sections = serialize_config(config.data, config.reading, config.model, config.training, config.gate)
    released_keys = [(name, [key for key in section if key in STORED_KEYS[name]]) for name, section in sections.items()]
    assert released_keys == list(STORED_KEYS.items())
    assert list(sections["reading"]["join"][0]) == ["file", "columns", "encoding", "key"]
    assert list(json.loads(format_schema(config.data, {}))) == ["format", *STORED_KEYS["data"], "prediction_ranges"]


def test_schema_round_trips_through_json():
    schema = FeatureSchema("y", "regression", features={"a": "whole", "b": "multi"}, item=("b",), ids=("a",), buckets=4)
    schema = replace(schema, other_labels={"p": ("0", "1"), "q": ("0", "1"), "r": ()}, label_parents={"q": ("p",)})
    assert parse_schema(format_schema(schema, {"y": (1, 5)}), "model") == schema


@given(st.sampled_from(["no", "007", "null", "1e3", "a: b", "~", "é #"]) | st.text(min_size=1, max_size=5))
def test_config_round_trips_through_yaml(tmp_path_factory, name):
    data = FeatureSchema(name + "y", "binary", name, "0", {name: "multi"})
    config = Config(data=data, model=ModelConfig("fm", 4), training=TrainingConfig(l2=1e-5, epochs=2))
    path = tmp_path_factory.mktemp("config") / "fmzoo.yaml"
    path.write_text(config.to_yaml(), encoding="utf-8")
    assert load_config(path) == config


def test_yaml_scalars_take_the_type_of_their_setting(write):
    config = load_config(write("data:\n  label: no\n  positive: yes\ntraining:\n  l2: 1e-3\n  epochs:\n"))
    assert (config.data.label, config.data.positive) == ("no", "yes")
    assert config.training == TrainingConfig(l2=0.001)


def test_yaml_shorthands_expand_and_paths_are_relative_to_the_file(write, tmp_path):
    config = load_config(write("data: {label: y, item: a}\nreading: {join: [u.csv, {file: i.csv, key: a}]}"))
    assert config.data.item == ("a",)
    assert config.reading.join == (SideTable(str(tmp_path / "u.csv")), SideTable(str(tmp_path / "i.csv"), key=("a",)))


@pytest.mark.parametrize("sequence_type", [list, np.array, pd.Index])
def test_column_names_may_be_any_sequence(sequence_type):
    data = load_config(label="y", categorical=sequence_type(["a", "b"]), item=sequence_type(["a", "c"])).data
    assert data.features == {"a": "categorical", "b": "categorical"}
    assert data.item == ("a", "c")


def test_positive_is_rejected_if_the_previous_model_is_a_regression():
    previous_schema = FeatureSchema("y", "regression", features={"a": "whole"})
    table = open_table(pd.DataFrame({"a": [1], "y": 5}))
    with pytest.raises(InputError, match="positive="):
        merge_previous_schema(FeatureSchema("y", positive="5"), previous_schema, table, "1")


def test_options_override_the_file(write):
    config = load_config(write(CONFIG_YAML), categorical=["a"], task="regression", model="fm")
    assert config.data == FeatureSchema("y", "regression", features={"a": "categorical"})
    assert config.model == ModelConfig("fm", dim=8)


@pytest.mark.parametrize(("name", "expected"), [(None, ModelConfig("fm", dim=4)), ("ffm", ModelConfig("ffm"))])
def test_previous_model_applies_unless_another_is_named(name, expected):
    assert build_config({"label": "y", "model": name}, {"name": "fm", "dim": 4}).model == expected


@pytest.mark.parametrize(
    ("content", "options", "pattern"),
    [
        (CONFIG_YAML + "\ntrainig: {}", {}, "unknown key 'trainig'"),
        (CONFIG_YAML + "\ntraining: {epoch: 2}", {}, "unknown key 'training.epoch'"),
        (CONFIG_YAML + "\ntraining: {epochs: many}", {}, "training.epochs.*integer.*'many'"),
        (CONFIG_YAML.replace("whole", "id"), {}, "data.features.a.*'categorical'.*'id'"),
        ("data: [", {}, "table.csv.*YAML"),
        ("just text", {}, "table.csv.*data, reading, model"),
        (CONFIG_YAML, {"model": "fm", "hidden": [8]}, "'fm'.*'hidden'"),
        (CONFIG_YAML, {"model": "linear", "dim": 8}, "'linear'.*'dim'"),
        (CONFIG_YAML, {"model": "xfm"}, "'xfm'.*linear, fm, deepfm"),
        (CONFIG_YAML, {"epochs": 0}, "epochs.*at least 1.*0"),
        (CONFIG_YAML, {"l2": float("nan")}, "l2.*at least 0.*nan"),
        (CONFIG_YAML, {"numeric": ["a"], "ignore": ["a"]}, "'a'.*numeric=.*ignore="),
        (CONFIG_YAML, {"ignore": ["y"]}, "'y'.*label"),
    ],
)
def test_build_config_rejects_invalid_settings(write, content, options, pattern):
    with pytest.raises(InputError, match=pattern):
        load_config(write(content), **options)


def test_an_option_replaces_the_files_alternative(write):
    path = write("data: {label: y}\ntraining: {max_epochs: 8, prior_precision: 20}", "best.yaml")
    training = load_config(path, epochs=3).training
    assert (training.epochs, training.max_epochs, training.prior_precision) == (3, None, 20)
