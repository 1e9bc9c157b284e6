import pandas as pd

from fmzoo.core.errors import use_flag_names
from fmzoo.core.schema import FeatureSchema
from fmzoo.summaries import describe_columns, describe_comparison


def test_column_table_is_aligned_and_keeps_names_as_text():
    schema = FeatureSchema("1e3", "binary", features={"007": "whole", "a\nb": "multi"})
    with use_flag_names():
        *table, hint = describe_columns(schema, {"007": "1.50"}).splitlines()
    assert table == ["column  type", "1e3     binary label", "007     whole         1.50", "'a\\nb'  multi"]
    assert "--categorical" in hint


def test_comparison_table_rounds_and_aligns_each_column():
    comparison = pd.DataFrame({"auc": [0.8, 0.75], "seconds": [12.34, 1], "megabytes": [0.5, 10]}, ["deepfm", "fm"])
    assert describe_comparison(comparison).splitlines() == [
        "           AUC  training s     MB",
        "deepfm  0.8000        12.3   0.50",
        "fm      0.7500         1.0  10.00",
    ]
