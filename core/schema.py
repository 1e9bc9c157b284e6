"""`FeatureSchema`: the type of each column, and the fields that it contributes to the one-hot encoding."""

# ruff: noqa: RUF009  (`declare_option` and `declare_setting` return a `dataclasses.field`.)

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from fmzoo.core.errors import InputError, escape_unprintable, format_list, format_option, quote_value
from fmzoo.core.layout import FieldLayout
from fmzoo.core.normalization import LOCAL_ZONE, NO_ZONE, parse_utc_offset
from fmzoo.core.options import (
    COLUMNS_GROUP,
    GENERAL_GROUP,
    MODEL_GROUP,
    declare_option,
    declare_setting,
    validate_ranges,
)
from fmzoo.core.tasks import BINARY, REGRESSION, TaskName, get_task

# A column has a feature type, and yields one or more fields, each with an encoding.
# These values are stored: "whole" is an integer, "multi" a multi-hot list, and "clock" a time of day.
FeatureType = Literal[
    "categorical",
    "whole",
    "numeric",
    "multi",
    "sequence",
    "text",
    "vector",
    "date",
    "datetime",
    "timestamp",
    "clock",
    "libfm",
    "libffm",
    "ignore",
]
FieldEncoding = Literal["categorical", "whole", "numeric", "sequence", "multi", "sparse", "text", "vector"]
DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal["point", "comma"]
Split = Literal["random", "time"]

LIST_SEPARATOR = "|"
MAX_LIST_LENGTH = 1000
DEFAULT_SEQUENCE_LENGTH = 50
MAX_VECTOR_LENGTH = 4096
BUCKET_COUNT = 32
HISTORY_COLUMN = "history"  # The sequence that the option `history` builds.
EMPTY_HISTORY = LIST_SEPARATOR  # A list without items. A missing value stands for the user's stored history.
CONTEXT, ITEM = "context", "item"  # The feature groups.

# In encoding order. A number has two buckets, an integer also its exact value, and a list has no fixed width.
ENCODING_WIDTHS: dict[FieldEncoding, int | None] = {
    "categorical": 1,
    "whole": 3,
    "numeric": 2,
    "sequence": 0,  # Its width is its length.
    "multi": None,
    "sparse": None,
    "text": None,
    "vector": None,
}
NUMERIC_DTYPES = {"whole": "float64", "timestamp": "float64", "numeric": "float32"}
SPARSE_TYPES: tuple[FeatureType, ...] = ("libfm", "libffm")
TIME_PART_ENCODINGS: dict[str, FieldEncoding] = {"day": "whole", "weekday": "categorical", "hour": "whole"}
TIME_PARTS = {
    "date": ["day", "weekday"],
    "datetime": [*TIME_PART_ENCODINGS],
    "timestamp": [*TIME_PART_ENCODINGS],
    "clock": ["hour"],
}


class Column(NamedTuple):
    """An input of the model, with its index in `FeatureSchema.columns`."""

    name: str
    feature_type: FeatureType
    index: int  # type: ignore[assignment]

    @property
    def key(self) -> str:
        """Its name in TensorFlow graphs, which allow only some characters."""
        return f"column_{self.index}"

    @property
    def serving_dtype(self) -> str:
        """The dtype of its input tensor in the SavedModel's signatures."""
        return NUMERIC_DTYPES.get(self.feature_type, "string")


class Field(NamedTuple):
    """The unit that has one pooled embedding in the model.

    Attributes:
        column: The column from which it is derived.
        part: The part of a time, such as "weekday", or the slot of a sparse row; None for the entire column.
        encoding: How its value becomes entries of the one-hot vector.
        index: Its index in `FeatureSchema.fields`.
    """

    column: Column
    part: str | None
    encoding: FieldEncoding
    index: int  # type: ignore[assignment]

    @property
    def name(self) -> str:
        """Its name in reports. It also salts the vocabulary's keys, so it is part of the stored format."""
        return self.column.name if self.part is None else f"{self.column.name} ({self.part})"

    @property
    def is_list(self) -> bool:
        """Whether it has a variable number of entries."""
        return ENCODING_WIDTHS[self.encoding] is None

    @property
    def missing_index(self) -> int:
        """The embedding row of its missing value."""
        return 2 * self.index

    @property
    def oov_index(self) -> int:
        """The embedding row of its out-of-vocabulary values."""
        return 2 * self.index + 1


@dataclass(frozen=True)
class FeatureSchema:
    """The label and each column's feature type. Schema inference completes whatever is left out.

    The embedding table's rows are, in order: two reserved rows for each field, the buckets of each number, the
    positions of each vector, and the vocabulary.

    Attributes:
        label: The column to predict, or "" if every row is a positive event. Before inference, it may be several names
            as a line of CSV. `task`, `positive` and `negative` describe the first.
        task: The name of the `Task`.
        positive: The label value of class 1 in a binary task, or the only one in retrieval.
        negative: The label value of class 0.
        classes: The label's values in a multiclass task.
        other_labels: The further labels, each with its negative and its positive value, or none if it is a number.
        label_parents: For a binary label, those others that must be positive for it to be.
        features: The feature type of each column.
        item: The columns that describe a candidate; the others are its context.
        user: The columns that describe the user.
        item_key: The one of `item` that identifies an item, if any.
        user_key: The one of `user` that identifies a user, if any.
        group: The column within whose values labelled rows are ranked; by default, `user_key`.
        weight: The column of sample weights.
        time: The column by which the latest rows are held out.
        split: "random" or "time". By default, a file in time order is split by time.
        history: The length of `HISTORY_COLUMN`, a sequence of each row's user's earlier items; 0 or None for none.
        sequence_lengths: The number of most recent items that are used of each sequence column.
        separators: For each list column, the character that separates its items, in addition to `LIST_SEPARATOR`.
        slots: The number of fields of each column of libFM or libFFM text.
        vector_lengths: The number of elements of each vector column.
        date_order: How to read 01/02/2024 in a file whose dates do not determine the order.
        decimal: The decimal mark that training was given, which then applies to every text file.
        time_zones: For each date column, the UTC offset to convert to, "none" or "local" (the default).
        ids: The integer columns that are ids, so that an out-of-vocabulary value's magnitude is not used.
        aliases: For each column that is one-to-one with another, that other column, which alone has embeddings.
        retired: The former feature types of columns that were inputs and are now ignored. Requests may still have them.
        vocabulary: The number of values, over all columns, that get a dedicated embedding row.
        buckets: The number of embedding rows into which a column's values beyond that limit are hashed.
        include_seen: Whether a user's recommendations may have items that they already have an event with.
        weights_only: Whether the export leaves out the side tables, the catalog and the users' seen items.

    Raises:
        InputError: If a setting is out of range, or contradicts another.
    """

    label: str = declare_option(
        "label",
        GENERAL_GROUP,
        "the column to predict, or several; leave it out if every row is a positive event",
        default="",
        metavar="COL",
    )
    task: TaskName | None = declare_option("task", COLUMNS_GROUP, "default: inferred from the label")
    positive: str | None = declare_option(
        "positive", COLUMNS_GROUP, "the label whose probability is predicted", metavar="VALUE"
    )
    negative: str | None = declare_setting("negative")
    features: dict[str, FeatureType] = declare_setting("features", dict)
    item: tuple[str, ...] = declare_option(
        "item", COLUMNS_GROUP, "the columns that describe an item, its key first", default=()
    )
    user: tuple[str, ...] = declare_option(
        "user", COLUMNS_GROUP, "the columns that describe the user, their key first", default=()
    )
    item_key: str | None = declare_setting("item_key")
    user_key: str | None = declare_setting("user_key")
    group: str | None = declare_option(
        "group", COLUMNS_GROUP, "the column that GAUC and NDCG group by (default: the user's key)", metavar="COL"
    )
    weight: str | None = declare_option(
        "weight", COLUMNS_GROUP, "the column that weights the loss and the metrics; '' for none", metavar="COL"
    )
    time: str | None = declare_option(
        "time", COLUMNS_GROUP, "validate on the latest rows by this column", metavar="COL"
    )
    split: Split | None = declare_option(
        "split", COLUMNS_GROUP, "how to hold out validation rows (default: by time, if the rows are in time order)"
    )
    classes: tuple[str, ...] = declare_setting("classes", ())
    other_labels: dict[str, tuple[str, ...]] = declare_setting("other_labels", dict)
    label_parents: dict[str, tuple[str, ...]] = declare_setting("label_parents", dict)
    history: int | None = declare_option(
        "history", COLUMNS_GROUP, "give each row its user's last N items, by --time", minimum=0, maximum=MAX_LIST_LENGTH
    )
    sequence_lengths: dict[str, int] = declare_setting("sequence_lengths", dict)
    separators: dict[str, str] = declare_setting("separators", dict)
    slots: dict[str, int] = declare_setting("slots", dict)
    vector_lengths: dict[str, int] = declare_setting("vector_lengths", dict)
    date_order: DateOrder | None = declare_setting("date_order")
    decimal: DecimalMark | None = declare_setting("decimal")
    time_zones: dict[str, str] = declare_setting("time_zones", dict)
    ids: tuple[str, ...] = declare_setting("ids", ())
    aliases: dict[str, str] = declare_setting("aliases", dict)
    retired: dict[str, FeatureType] = declare_setting("retired", dict)
    vocabulary: int = declare_setting("vocabulary", 2_000_000)
    buckets: int = declare_setting("buckets", 65_536)
    include_seen: bool | None = declare_option(
        "include_seen", COLUMNS_GROUP, "recommend, and validate on, items that a user has already seen"
    )
    weights_only: bool | None = declare_option(
        "weights_only", MODEL_GROUP, "leave the side tables, the catalog and the seen items out of the export"
    )

    def __post_init__(self) -> None:
        self._validate_labels()
        if self.weight and self.features.get(self.weight, "ignore") != "ignore":
            raise InputError(f"{quote_value(self.weight)} is the weight, and cannot also be a feature")
        if self.vocabulary < 0 or self.buckets < 1:
            raise InputError(
                f"vocabulary must be at least 0, and buckets at least 1, not {self.vocabulary} and {self.buckets}"
            )
        validate_ranges(self)
        limits = {"slots": MAX_LIST_LENGTH, "sequence_lengths": MAX_LIST_LENGTH, "vector_lengths": MAX_VECTOR_LENGTH}
        for key, limit in limits.items():
            for name, size in getattr(self, key).items():
                if not 1 <= size <= limit:
                    raise InputError(f"{key} must be between 1 and {limit}, not {size} for {quote_value(name)}")
        for name, separator in self.separators.items():
            if len(separator) != 1:
                raise InputError(
                    f"separators must each be one character, not {quote_value(separator)} for {quote_value(name)}"
                )
        if self.split == "random" and self.time:
            raise InputError(
                f"{format_option('split', 'random')} contradicts "
                f"{format_option('time', escape_unprintable(self.time))}; give one of the two"
            )
        for name, zone in self.time_zones.items():
            if zone not in (LOCAL_ZONE, NO_ZONE) and parse_utc_offset(zone) is None:
                raise InputError(
                    f"time_zones of {quote_value(name)} must be a UTC offset such as '+09:00', {LOCAL_ZONE!r} or "
                    f"{NO_ZONE!r}, not {quote_value(zone)}"
                )

    def _validate_labels(self) -> None:
        task = get_task(self.task) if self.task else None
        if task and task.has_labels and not task.is_binary and (self.positive, self.negative) != (None, None):
            raise InputError(
                f"a {'multiclass task' if task.is_multiclass else 'regression'} has no positive value; "
                f"leave out {format_option('positive')} or {format_option('task')}"
            )
        for name in filter(None, self.label_names):
            if name in (*self.features, self.weight, self.time):
                raise InputError(
                    f"{quote_value(name)} is the label, and cannot also be a feature, the weight or the time column"
                )
        for name, classes in self.other_labels.items():
            if len(classes) not in (0, 2):
                raise InputError(f"other_labels must give {quote_value(name)} a negative and a positive value, or none")

    @property
    def label_names(self) -> list[str]:
        """`label` and `other_labels`."""
        return [self.label, *self.other_labels]

    @cached_property
    def label_schemas(self) -> list["FeatureSchema"]:
        """For each label, the schema that has it alone."""
        if not self.other_labels:
            return [self]
        first = replace(self, other_labels={}, label_parents={})
        return [first] + [
            replace(
                first, label=name, task=(BINARY if classes else REGRESSION).name, negative=negative, positive=positive
            )
            for name, classes in self.other_labels.items()
            for negative, positive in [classes or (None, None)]
        ]

    @property
    def output_names(self) -> list[str]:
        """The name of each of the model's several logits: the labels or the classes. Empty if it has one."""
        return self.label_names if self.other_labels else list(self.classes)

    @property
    def prediction_keys(self) -> list[str]:
        """The outputs of a signature that `predict` returns."""
        predictions = [self.get_output_key("prediction", name) for name in self.label_names]
        return predictions + [f"probability_{name}" for name in self.classes]

    @property
    def task_arguments(self) -> dict[str, Any]:
        """The arguments of `FieldModel` and of `Objective.from_task` that describe the outputs."""
        if not self.other_labels:
            return {"task": self.task} | ({"classes": len(self.classes)} if self.classes else {})
        parents = [list(map(self.label_names.index, self.label_parents.get(name, ()))) for name in self.label_names]
        return {"task": [schema.task for schema in self.label_schemas], "parents": parents}

    @property
    def has_labels(self) -> bool:
        """Whether rows are read with their label, which holds for all tasks but retrieval."""
        return get_task(self.task).has_labels

    @property
    def key_names(self) -> list[str]:
        """The user's key and the item's, where there are such."""
        return [name for name in (self.user_key, self.item_key) if name]

    @cached_property
    def columns(self) -> list[Column]:
        """The model's inputs, sorted by name so that the order of a file's columns has no effect."""
        features: dict[str, FeatureType] = (
            {**self.features, HISTORY_COLUMN: "sequence"} if self.history else self.features
        )
        names = sorted(name for name, feature_type in features.items() if feature_type != "ignore")
        return [Column(name, features[name], index) for index, name in enumerate(names)]

    @property
    def table_columns(self) -> list[Column]:
        """The inputs that a table must have: all but a history that is built."""
        return [column for column in self.columns if not self.is_built_history(column.name)]

    @property
    def user_columns(self) -> tuple[str, ...]:
        """The names of the inputs that describe the user: `user` and the sequences."""
        return (*self.user, *(field.name for field in self.select_fields("sequence")))

    @cached_property
    def fields(self) -> list[Field]:
        """The model's fields: fixed-width ones before lists, and then sorted by feature group, encoding and column."""
        encodings = list(ENCODING_WIDTHS)
        fields = [
            Field(column, part, encoding, 0)
            for column in self.columns
            for part, encoding in self._list_field_parts(column)
        ]
        fields.sort(key=lambda field: (field.is_list, field.column.name in self.item, encodings.index(field.encoding)))
        return [field._replace(index=index) for index, field in enumerate(fields)]

    @property
    def oov_field_indices(self) -> dict[str, list[int]]:
        """The field indices of each column with a vocabulary, except times and text, where new values are normal."""
        indices: dict[str, list[int]] = {}
        for field in self.fields:
            if field.encoding not in ("numeric", "vector", "text") and field.column.feature_type not in TIME_PARTS:
                indices.setdefault(field.column.name, []).append(field.index)
        return indices

    @property
    def feature_groups(self) -> dict[str, list[Field]]:
        """The fields of `CONTEXT`, and those of `ITEM` if there are any."""
        context_fields = [field for field in self.fields if field.column.name not in self.item]
        item_fields = [field for field in self.fields if field.column.name in self.item]
        return {CONTEXT: context_fields, ITEM: item_fields} if item_fields else {CONTEXT: context_fields}

    @cached_property
    def layout(self) -> FieldLayout:
        """The layout of an encoded row."""
        lengths = {field.index: self.get_sequence_length(field.name) for field in self.select_fields("sequence")}
        return FieldLayout(
            (lengths.get(field.index, ENCODING_WIDTHS[field.encoding]) for field in self.fields), lengths
        )

    @property
    def first_bucket_index(self) -> int:
        """The first embedding row after the reserved rows."""
        return 2 * len(self.fields)

    @property
    def first_vector_index(self) -> int:
        """The first embedding row after the numbers' buckets."""
        return self.first_bucket_index + (BUCKET_COUNT + 1) * len(self.select_fields("whole", "numeric"))

    @cached_property
    def vector_indices(self) -> dict[Field, range]:
        """The embedding rows of each vector field, one for each position. They are its learned projection."""
        indices, start = {}, self.first_vector_index
        for field in self.select_fields("vector"):
            indices[field] = range(start, start := start + self.get_vector_length(field.name))
        return indices

    @property
    def first_vocabulary_index(self) -> int:
        """The first embedding row after the vectors' positions."""
        return self.first_vector_index + sum(map(len, self.vector_indices.values()))

    def find_label(self, name: str | None) -> str:
        """Returns the label that `name` matches in any case, or the first for None. Raises an `InputError` if none."""
        matches = [label for label in self.label_names if name is None or label.casefold() == name.casefold()]
        if not matches:
            labels = format_list(filter(None, self.label_names)) or "none"
            raise InputError(f"the model has no label {quote_value(str(name))}; it has {labels}")
        return name if name in matches else matches[0]

    def get_output_key(self, output: str, label: str) -> str:
        """Returns the name under which a signature returns `output`, such as "prediction", for `label`."""
        return f"{output}_{label}" if self.other_labels else output

    def is_built_history(self, name: str) -> bool:
        """Whether `name` is the column that the option `history` builds."""
        return bool(self.history) and name == HISTORY_COLUMN

    def get_column(self, name: str | None) -> Column:
        """Returns the input column `name`. One that is not an input, such as an ignored join key, is text."""
        return next((column for column in self.columns if column.name == name), Column(str(name), "categorical", -1))

    def get_key_field(self, name: str | None) -> Field:
        """Returns the field of the key column `name`."""
        [field] = (field for field in self.fields if field.column.name == name)
        return field

    def get_group_columns(self, feature_group: str) -> list[Column]:
        """Returns the columns of `feature_group`, which is `CONTEXT` or `ITEM`."""
        return [column for column in self.columns if (column.name in self.item) == (feature_group == ITEM)]

    def select_fields(self, *encodings: FieldEncoding) -> list[Field]:
        """Returns the fields that have one of `encodings`."""
        return [field for field in self.fields if field.encoding in encodings]

    def get_field_indices(self, columns: tuple[str, ...]) -> list[int]:
        """Returns the indices of the fields that are derived from the named `columns`."""
        return [field.index for field in self.fields if field.column.name in columns]

    def get_field_slice(self, field: Field) -> slice:
        """Returns the entries of `field` in an encoded row."""
        return self.layout.get_slice(field.index)

    def get_time_zone(self, name: str) -> str:
        """Returns the `time_zones` entry of the column `name`, or `LOCAL_ZONE` if it has none."""
        return self.time_zones.get(name, LOCAL_ZONE)

    def get_sequence_length(self, name: str) -> int:
        """Returns the number of most recent items that are used of the sequence column `name`."""
        if self.history and name == HISTORY_COLUMN:
            return self.history
        return self.sequence_lengths.get(name, DEFAULT_SEQUENCE_LENGTH)

    def get_vector_length(self, name: str) -> int:
        """Returns the `vector_lengths` entry of the column `name`, or raises an `InputError` if it has none."""
        if name not in self.vector_lengths:
            raise InputError(f"vector_lengths has no entry for the vector column {quote_value(name)}; add its length")
        return self.vector_lengths[name]

    def _list_field_parts(self, column: Column) -> list[tuple[str | None, FieldEncoding]]:
        """Returns the `part` and the `encoding` of each of the column's fields."""
        if column.feature_type in ("categorical", "whole", "numeric", "sequence", "multi", "text", "vector"):
            return [(None, column.feature_type)]
        if column.feature_type in TIME_PARTS:
            return [(part, TIME_PART_ENCODINGS[part]) for part in TIME_PARTS[column.feature_type]]
        return [(str(slot), "sparse") for slot in range(self.slots.get(column.name, 1))]
