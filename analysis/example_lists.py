"""A few users' seen and recommended items, for the training report."""

from typing import Any

import numpy as np
import pyarrow as pa

from fmzoo.serving import signature_names
from fmzoo.serving.saved_model import SavedModel
from fmzoo.tables.batching import to_arrays
from fmzoo.tables.catalog import Catalog
from fmzoo.tables.keys import format_keys

USER_COUNT, ITEM_COUNT = 5, 5


def list_example_recommendations(model: SavedModel, catalog: Catalog) -> list[dict[str, Any]]:
    """Returns the `user`, some `seen` items and the `recommended` ones, for random users and for an unknown one.

    An item is shown by its alias, such as a title, if it has one. A model without `recommend` gives no examples.
    """
    if signature_names.RECOMMEND not in model.signatures:
        return []
    schema, seen = model.schema, catalog.seen_items
    users = np.random.default_rng(0).choice(len(seen.users), min(USER_COUNT, len(seen.users)), replace=False)
    user_keys, column = [*seen.users.keys.take(users).to_pylist(), None], schema.get_column(schema.user_key)
    batch = pa.record_batch(
        [pa.array(user_keys, pa.string()).cast(pa.type_for_alias(column.serving_dtype))], [column.name]
    )
    lists = model.run(to_arrays(batch, [column]), signature_names.RECOMMEND)["items"][:, :ITEM_COUNT]
    title_names = [name for name, key in schema.aliases.items() if key == schema.item_key and name in schema.item]

    def describe_items(indices: np.ndarray) -> list[str]:
        titles = [
            format_keys(catalog.items[name].take(indices)).to_pylist() for name in [*title_names, schema.item_key]
        ]
        return [next(filter(None, candidates)) for candidates in zip(*titles, strict=True)]

    seen_lists = [seen.weights[[user]].indices[:ITEM_COUNT] for user in users] + [np.empty(0, int)]
    return [
        {
            "user": key or "(unknown)",
            "seen": describe_items(seen_items),
            "recommended": describe_items(catalog.item_index.find_indices(pa.array(items[items != b""], pa.string()))),
        }
        for key, seen_items, items in zip(user_keys, seen_lists, lists, strict=True)
    ]
