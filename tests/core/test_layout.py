"""`FieldLayout` against a row that is written out entry by entry."""

import doctest

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmzoo.core import layout as layout_module
from fmzoo.core.layout import FieldLayout

fixed_widths, list_counts, list_lengths = st.lists(st.integers(1, 3), max_size=5), st.integers(0, 3), st.integers(1, 4)


def build_layout_and_row(widths, list_count, list_length):
    """Returns a layout, and the field index of each entry of a row."""
    row = [field for field, width in enumerate(widths) for _ in range(width)]
    for _ in range(list_length):
        row += range(len(widths), len(widths) + list_count)
    return FieldLayout([*widths, *[None] * list_count]), row


@given(fixed_widths, list_counts, list_lengths)
def test_a_slice_selects_all_entries_of_its_field(widths, list_count, list_length):
    layout, row = build_layout_and_row(widths, list_count, list_length)
    for field in range(layout.field_count):
        assert row[layout.get_slice(field)] == [field] * row.count(field)


@given(fixed_widths, st.integers(1, 3), list_lengths)
def test_segment_ids_give_the_field_of_each_entry(widths, list_count, list_length):
    layout, row = build_layout_and_row(widths, list_count, list_length)
    list_ids = layout.compute_list_segment_ids(np.arange(list_count * list_length))
    assert [*layout.fixed_segment_ids, *list_ids] == row


@given(fixed_widths, list_counts, list_lengths)
def test_runs_pool_each_fixed_field_in_order(widths, list_count, list_length):
    layout, row = build_layout_and_row(widths, list_count, list_length)
    runs = ([row[entries] for entries in run.slices] for run in layout.iterate_fixed_runs())
    pooled = [list(entries) for run in runs for entries in zip(*run, strict=True)]
    assert pooled == [[field] * width for field, width in enumerate(widths)]


@given(fixed_widths, st.integers(1, 3), list_lengths)
def test_row_width_and_list_length_are_inverses(widths, list_count, list_length):
    layout, row = build_layout_and_row(widths, list_count, list_length)
    assert layout.compute_row_width(list_length) == len(row)
    assert layout.compute_list_length(len(row)) == list_length


def test_only_a_layout_without_lists_has_a_row_width():
    assert FieldLayout([1, 3]).row_width == 4
    assert FieldLayout([1, None]).row_width is None


def test_fields_can_be_selected_and_widened():
    layout = FieldLayout([1, 3, None])
    assert layout.select_fields([1, 1, 2]) == FieldLayout([3, 3, None])
    assert layout.widen_fields([0], 9) == FieldLayout([10, 3, None])


def test_a_list_before_a_fixed_field_is_rejected():
    with pytest.raises(ValueError, match=r"`widths`.*\[None, 1\]"):
        FieldLayout([None, 1])


def test_the_docstring_example_is_correct():
    assert doctest.testmod(layout_module) == (0, 3)
