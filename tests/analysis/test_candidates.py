import pandas as pd
import pytest

from fmzoo.analysis.candidates import Candidates
from fmzoo.core.errors import InputError
from fmzoo.core.schema import FeatureSchema
from fmzoo.tables.sources import open_table

SCHEMA = FeatureSchema("y", features={"user": "whole", "item": "categorical"}, item=("item",))


def open_frame(**columns):
    return open_table(pd.DataFrame(columns))


def test_excluded_pairs_match_after_key_normalization(write):
    exclude = open_table(write("user;item;price\n5,0;8,0;1,5\n06;07;2,5\n"))
    candidates = Candidates(SCHEMA, open_frame(user=[5, 6]), open_frame(item=["7", "07", "8"]), exclude, ())
    [(_, user_keys, excluded_items)] = candidates.iterate_user_batches(10)
    assert user_keys.to_pylist() == ["5", "6"]
    assert excluded_items.to_pylist() == [[2], [1]]


def test_duplicate_items_count_once_in_order_of_first_occurrence():
    candidates = Candidates(SCHEMA, open_frame(user=[5]), open_frame(item=["b", "a", "b"]), None, ())
    assert candidates.item_keys.to_pylist() == ["b", "a"]


@pytest.mark.parametrize(("keys", "pattern"), [(["user"], "keys=.*'user'"), (["user", "sku"], "'sku'.*keys=")])
def test_invalid_keys_are_rejected(keys, pattern):
    with pytest.raises(InputError, match=pattern):
        Candidates(SCHEMA, open_frame(user=[5]), open_frame(item=["a", "b"], sku=["x", "x"]), None, keys)
