"""The codes of an encoded row: the categories by which target statistics group the rows."""

from collections.abc import Sequence
from typing import NamedTuple

from fmzoo.core.schema import FeatureSchema, Field


class CodeColumn(NamedTuple):
    """One int32 column of the codes: a hash of the exact value of `field` or, if `is_binned`, its number's bucket."""

    field: Field
    is_binned: bool

    @property
    def name(self) -> str:
        """Its name in reports."""
        return self.field.name + " (binned)" * (self.is_binned and self.field.encoding != "numeric")


def list_code_columns(schema: FeatureSchema) -> list[CodeColumn]:
    """Returns the columns in the order of the Transform graph's output. An integer has two, and a list has none."""
    return [
        CodeColumn(field, is_binned)
        for fields in schema.feature_groups.values()
        for is_binned, encodings in [(False, ("categorical", "whole")), (True, ("whole", "numeric"))]
        for field in fields
        if field.encoding in encodings
    ]


def name_crosses(crosses: Sequence[Sequence[int]], schema: FeatureSchema, targets: Sequence[int] = ()) -> list[str]:
    """Returns a name such as "user x hour" for each of `crosses`, which have indices of code columns.

    If the model has several outputs, it ends with the name of the cross's entry in `targets`.
    """
    columns = list_code_columns(schema)
    names = [" x ".join(columns[index].name for index in cross) for cross in crosses]
    if not (schema.output_names and targets):
        return names
    return [f"{name} for {schema.output_names[target]}" for name, target in zip(names, targets, strict=True)]
