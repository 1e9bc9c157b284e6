import pytest

from fmzoo.core.errors import InputError
from fmzoo.core.schema import BUCKET_COUNT, CONTEXT, ITEM, FeatureSchema

FEATURES = {"tags": "multi", "price": "numeric", "at": "date", "user": "categorical", "row": "ignore", "id": "whole"}
SCHEMA = FeatureSchema("y", features=FEATURES, item=("id", "tags"))


def test_columns_are_sorted_by_name_without_ignored_ones():
    assert [column.name for column in SCHEMA.columns] == ["at", "id", "price", "tags", "user"]


def test_fields_are_sorted_by_group_and_encoding_with_lists_last():
    assert [field.name for field in SCHEMA.fields] == ["at (weekday)", "user", "at (day)", "price", "id", "tags"]
    assert SCHEMA.layout.widths == (1, 1, 3, 2, 3, None)


def test_item_columns_form_a_feature_group():
    indices = {name: [field.index for field in fields] for name, fields in SCHEMA.feature_groups.items()}
    assert indices == {CONTEXT: [0, 1, 2, 3], ITEM: [4, 5]}


def test_embedding_table_has_reserved_rows_then_buckets_then_vocabulary():
    reserved_rows = [row for field in SCHEMA.fields for row in (field.missing_index, field.oov_index)]
    assert reserved_rows == list(range(SCHEMA.first_bucket_index))
    assert SCHEMA.first_vocabulary_index == 12 + 3 * (BUCKET_COUNT + 1)


def test_sparse_column_has_a_field_for_each_slot():
    schema = FeatureSchema("y", features={"x": "libffm"}, slots={"x": 2})
    assert [field.name for field in schema.fields] == ["x (0)", "x (1)"]


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"task": "regression", "positive": "1"}, "positive=.*task="),
        ({"features": {"y": "numeric"}}, "'y'.*label"),
        ({"weight": "w", "features": {"w": "numeric"}}, "'w'.*weight"),
        ({"vocabulary": -1}, "vocabulary.*-1"),
        ({"buckets": 0}, "buckets.*0"),
        ({"slots": {"x": 1001}}, "slots.*1001.*'x'"),
        ({"separators": {"x": ";;"}}, "separators.*';;'.*'x'"),
        ({"split": "random", "time": "at"}, "split='random'.*time='at'"),
        ({"time_zones": {"at": "Tokyo"}}, "time_zones.*'at'.*'Tokyo'"),
    ],
)
def test_schema_rejects_invalid_settings(settings, pattern):
    with pytest.raises(InputError, match=pattern):
        FeatureSchema("y", **settings)
