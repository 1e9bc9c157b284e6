"""Builds an untrained model from a `ModelConfig`."""

from collections.abc import Sequence
from typing import Any

from fmzoo.core.config import ModelConfig
from fmzoo.core.errors import format_option
from fmzoo.core.layout import Widths
from fmzoo.core.registry import MODEL_SPECS
from fmzoo.core.tasks import TaskName
from fmzoo.models.base import FieldModel

# Registers every class with Keras, because a `.keras` file can name any of them.
for _spec in MODEL_SPECS.values():
    _spec.import_class()


def build_model(
    config: ModelConfig,
    *,
    rows: int,
    fields: int | Widths,
    task: TaskName | Sequence[TaskName],
    user: Sequence[int] = (),
    item: Sequence[int] = (),
    candidate: int | None = None,
    **arguments: Any,
) -> FieldModel:
    """Builds an untrained model of any architecture that is trained by gradient descent.

    Args:
        config: The model's name and settings.
        rows: The size of the index range that all fields share.
        fields: The number of fields or their widths, as in `FieldModel`.
        task: The type of the label.
        user: The indices of the user's fields, for the models that accept them.
        item: The indices of the item's fields.
        candidate: The index of the item's key, for the models that attend from it.
        **arguments: Further arguments of the model's class, such as `sequences`.

    Raises:
        ValueError: If training chooses the model's architecture, if it requires `user` and `item` and either is
            empty, or if it names a function that cannot be imported or returns invalid terms.
    """
    if config.spec.learns_architecture:
        raise ValueError(
            f"{config.name} learns its architecture from the data and cannot be built untrained; call fit_gbfm"
        )
    if config.spec.requires_user_item_fields and not (user and item):
        raise ValueError(
            f"{config.name} requires the user's and the item's columns; "
            f"set {format_option('user')} and {format_option('item')}"
        )
    arguments |= {"rows": rows, "fields": fields, "task": task}
    arguments |= {name: value for name, value in config.settings.items() if value is not None}
    if config.name not in MODEL_SPECS:
        arguments["function"] = config.name
    model_class = config.spec.import_class()
    if model_class.accepts_user_item_fields:
        arguments |= {"user": tuple(user), "item": tuple(item)}
    if "candidate" in model_class.pooling_settings:
        arguments["candidate"] = candidate
    return model_class(**arguments)
