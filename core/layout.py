"""`FieldLayout`: which columns of an encoded batch belong to which field."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

Widths = Sequence[int | None]  # The number of entries of each field, or None for a list.


class FieldRun(NamedTuple):
    """Consecutive fields of one width. Each of the `slices` selects one entry of every field, in field order."""

    field_count: int
    slices: list[slice]


@dataclass(frozen=True, init=False)
class FieldLayout:
    """The layout of an encoded row, which is a sequence of (index, value) entries of a sparse one-hot vector.

    The fixed-width fields come first, each with consecutive entries. A sequence has its most recent item first. Any
    other field of several entries ends with the two buckets around its number. The list fields follow and are
    interleaved, so that appending entries of value 0 pads all of them. A model sum-pools the embeddings of each
    field's entries.

    Args:
        widths: The number of entries of each field, or None for a list.
        sequences: The indices of the fixed-width fields that are sequences.

    Raises:
        ValueError: If a fixed-width field follows a list, or one of `sequences` is not a fixed-width field.

    Example:
        >>> layout = FieldLayout([1, 2, None, None])
        >>> row = ["user", "price", "price", "genre", "tag", "genre", "tag"]
        >>> row[layout.get_slice(1)], row[layout.get_slice(3)]
        (['price', 'price'], ['tag', 'tag'])
    """

    widths: tuple[int | None, ...]
    sequences: tuple[int, ...]

    def __init__(self, widths: Iterable[int | None], sequences: Iterable[int] = ()) -> None:
        object.__setattr__(self, "widths", tuple(widths))
        object.__setattr__(self, "sequences", tuple(sorted(sequences)))
        if None in self.widths[: self.fixed_field_count]:
            raise ValueError(
                f"Expected the list fields (None) to come last in `widths`, but received {list(self.widths)}. "
                "Reorder the fields."
            )
        if not set(self.sequences) <= set(range(self.fixed_field_count)):
            raise ValueError(
                f"Expected `sequences` to be indices of the {self.fixed_field_count} fixed-width fields, "
                f"but received {list(self.sequences)}."
            )

    @classmethod
    def from_field_count(cls, field_count: int) -> "FieldLayout":
        """Returns the layout in which every field has one entry."""
        return cls([1] * field_count)

    @property
    def field_count(self) -> int:
        return len(self.widths)

    @property
    def list_count(self) -> int:
        return self.widths.count(None)

    @property
    def fixed_field_count(self) -> int:
        return self.field_count - self.list_count

    @property
    def fixed_width(self) -> int:
        """The number of entries before the first list's."""
        return sum(filter(None, self.widths))

    @property
    def row_width(self) -> int | None:
        """The number of entries of a row, or None if it depends on the longest list."""
        return None if self.list_count else self.fixed_width

    @property
    def fixed_segment_ids(self) -> list[int]:
        """The field index of each of the first `fixed_width` entries."""
        return [index for index, width in enumerate(self.widths) for _ in range(width or 0)]

    def compute_list_segment_ids(self, offsets: Any) -> Any:
        """Returns the field index of the entries at `offsets` (an array or a tensor) after the fixed-width ones."""
        return self.fixed_field_count + offsets % self.list_count

    def is_list(self, field_index: int) -> bool:
        """Whether the field has a variable number of entries."""
        return self.widths[field_index] is None

    def has_buckets(self, field_index: int) -> bool:
        """Whether the field's last two entries are the buckets around a number."""
        return (self.widths[field_index] or 1) > 1 and field_index not in self.sequences

    def get_slice(self, field_index: int) -> slice:
        """Returns the field's entries in a row. A list's slice has a step and no end."""
        start, width = sum(width or 1 for width in self.widths[:field_index]), self.widths[field_index]
        return slice(start, start + width) if width else slice(start, None, self.list_count)

    def iterate_fixed_runs(self) -> Iterator[FieldRun]:
        """Groups the fixed-width fields so that each group is pooled with one addition for each entry."""
        start = 0
        for width, run in groupby(filter(None, self.widths)):
            field_count = len(list(run))
            end = start + field_count * width
            yield FieldRun(field_count, [slice(start + offset, end, width) for offset in range(width)])
            start = end

    def compute_list_length(self, row_width: int) -> int:
        """Returns the padded length of each list in a row of `row_width` entries, rounded up; 0 without lists."""
        return self.list_count and -((self.fixed_width - row_width) // self.list_count)

    def compute_row_width(self, list_length: int) -> int:
        """Returns the number of entries of a row whose lists are padded to `list_length`."""
        return self.fixed_width + self.list_count * list_length

    def select_fields(self, field_indices: Iterable[int]) -> "FieldLayout":
        """Returns the layout of those fields, which may repeat."""
        field_indices = list(field_indices)
        sequences = (position for position, index in enumerate(field_indices) if index in self.sequences)
        return FieldLayout((self.widths[index] for index in field_indices), sequences)

    def split_sequences(self, get_segment_widths: Callable[[int], list[int]]) -> tuple["FieldLayout", list[int]]:
        """Returns the layout that has a field for each segment of a sequence, and each of its fields' source index.

        `get_segment_widths` maps a sequence's length to the widths of its consecutive segments.
        """
        segments = [
            (segment_width, index)
            for index, width in enumerate(self.widths)
            for segment_width in (get_segment_widths(width) if width and index in self.sequences else [width])
        ]
        return FieldLayout(width for width, _ in segments), [index for _, index in segments]

    def take_fields(self, entries: Any, field_indices: Sequence[int], ops: Any) -> Any:
        """Returns the columns of `entries` of the ascending `field_indices`, which include all lists.

        `ops` is NumPy or `keras.ops`.
        """
        if len(field_indices) == self.field_count:
            return entries
        columns = [column for column, index in enumerate(self.fixed_segment_ids) if index in field_indices]
        return ops.concatenate([ops.take(entries, columns, axis=1), entries[:, self.fixed_width :]], axis=1)

    def prepend_fields(self, field_count: int, width: int) -> "FieldLayout":
        """Returns the layout that starts with `field_count` more fields of `width` entries."""
        return FieldLayout([*[width] * field_count, *self.widths], (index + field_count for index in self.sequences))

    def widen_fields(self, field_indices: Collection[int], entry_count: int) -> "FieldLayout":
        """Returns the layout with `entry_count` more entries in each of those fixed-width fields."""
        widths = (width and width + entry_count * (index in field_indices) for index, width in enumerate(self.widths))
        return FieldLayout(widths, self.sequences)
