"""Infers each label's task and classes from its values."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import permutations

from fmzoo.core.errors import InputError, format_list, format_option, quote_value
from fmzoo.core.options import parse_names
from fmzoo.core.schema import FeatureSchema
from fmzoo.core.tasks import BINARY, MULTICLASS, REGRESSION, RETRIEVAL, Task, get_task
from fmzoo.tables.casts import MISSING_TOKENS, Cast, build_is_missing_sql, build_label_class_sql
from fmzoo.tables.label_parents import infer_label_parents
from fmzoo.tables.reader import raise_first_invalid_value
from fmzoo.tables.table import Table, connect_database, quote_literal

MAX_LABELS, MAX_CLASSES = 16, 100
MAX_OUTLIER_FRACTION = 0.01
# Each pair is (positive, negative).
STANDARD_CLASS_PAIRS = [("1", "0"), ("1", "-1"), ("true", "false"), ("yes", "no"), ("y", "n"), ("t", "f")]
ANTONYM_PAIRS = [("positive", "negative"), ("pos", "neg")]
NEGATION_PREFIX = r"(not?|non|un|in|dis)[-_ ]?"


def resolve_label_names(table: Table, schema: FeatureSchema) -> list[str]:
    """Returns the label columns as `table` spells them. `schema.label` is one column, or else a line of several.

    Raises:
        InputError: If `table` lacks one, or there are more than `MAX_LABELS`.
    """
    is_one_name = table.match_column_name(schema.label) or "," not in schema.label
    names = [*([schema.label] if is_one_name else parse_names(schema.label)), *schema.other_labels]
    names = list(dict.fromkeys(map(table.require_column, filter(None, names))))
    if len(names) > MAX_LABELS:
        raise InputError(f"{format_option('label')} names {len(names)} columns; give at most {MAX_LABELS}")
    return names


def infer_labels(
    tables: Sequence[Table], schema: FeatureSchema, names: Sequence[str]
) -> tuple[FeatureSchema, dict[str, str]]:
    """Returns `schema` with the tasks and the classes of the labels `names`, and a note that describes each.

    Raises:
        InputError: If the only label is missing in a row, a label has one value outside retrieval, or its values do
            not suit its task.
    """
    if len(names) < 2:
        schema, note = _infer_label(tables, replace(schema, label_parents={}))
        return schema, {schema.label: note} if schema.label else {}
    declared_classes = {tables[0].match_column_name(name): values for name, values in schema.other_labels.items()}
    label_schemas, notes = [], {}
    for name in names:
        declared = replace(schema, label=name, positive=None, other_labels={}, user=(), item=())
        if (classes := declared_classes.get(name)) is not None:
            task, positive = (BINARY, classes[1]) if classes else (REGRESSION, None)
            declared = replace(declared, task=task.name, positive=positive, negative=None)
        elif name != names[0]:
            declared = replace(declared, task=None, negative=None)
        label_schema, notes[name] = _infer_label(
            tables, declared, is_one_of_several=True, shared_positive=schema.positive
        )
        label_schemas.append(label_schema)
    if schema.positive and _normalize_class(schema.positive) not in [inferred.positive for inferred in label_schemas]:
        raise InputError(
            f"no binary label has the value {quote_value(schema.positive)}; correct {format_option('positive')}"
        )
    first, *others = label_schemas
    other_labels = {other.label: tuple(filter(None, (other.negative, other.positive))) for other in others}
    schema = replace(
        schema, task=first.task, positive=first.positive, negative=first.negative, other_labels=other_labels
    )
    schema = replace(schema, label_parents=infer_label_parents(tables, schema))
    for name, parents in schema.label_parents.items():
        notes[name] += f", and only with {format_list(parents)}" * bool(parents)
    return schema, notes


def _infer_label(
    tables: Sequence[Table],
    schema: FeatureSchema,
    *,
    is_one_of_several: bool = False,
    shared_positive: str | None = None,
) -> tuple[FeatureSchema, str]:
    """Returns `schema` with the task and the classes of its `label`, and the note.

    A label that `is_one_of_several` may be missing, and takes `shared_positive` if that is one of its two values.
    """
    has_keys = bool(schema.user and schema.item)
    if not schema.label and (not has_keys or (schema.task and schema.has_labels)):
        raise InputError(
            f"no label is named; give its column with {format_option('label')}, or for a log of positive events give "
            f"{format_option('user')} and {format_option('item')}"
        )
    if not schema.label:
        return replace(schema, task=RETRIEVAL.name, positive=None), ""
    counts, spellings = Counter[str](), dict[str, str]()
    for table in tables:
        table_counts, table_spellings = _count_classes(table, schema.label, allows_missing=is_one_of_several)
        counts, spellings = counts + table_counts, table_spellings | spellings
    location = f"{tables[0].name}, column {quote_value(schema.label)}"
    if schema.task and not schema.has_labels and not (has_keys and len(counts) == 1):
        raise InputError(
            f"{location} has {format_list(counts)}, but retrieval takes positive events alone; keep only those rows, "
            f"and give {format_option('user')} and {format_option('item')}"
        )
    if len(counts) < 2:
        value = next(iter(counts), None)
        is_negative = value in {negative for _, negative in [*STANDARD_CLASS_PAIRS, *ANTONYM_PAIRS]}
        if has_keys and not is_negative and not (schema.task and schema.has_labels):
            return replace(schema, task=RETRIEVAL.name, positive=value), f"always {quote_value(value)}"
        raise InputError(
            f"{location}: every label is {format_list(counts) or 'missing'}; training needs at least two values"
        )
    if schema.task is None:
        _reject_outlier_labels(tables, schema.label, counts)
    task = get_task(schema.task) if schema.task else _choose_task(counts, schema)
    if task.is_multiclass and is_one_of_several:
        raise InputError(
            f"{location} has the classes {format_list(counts)}, but each of several labels must be binary or numeric; "
            "train on it alone"
        )
    if task.is_multiclass:
        classes = schema.classes or _sort_classes(counts, spellings, location)
        return replace(schema, task=task.name, classes=classes), f"{len(classes)} classes: {format_list(classes, 5)}"
    if not task.is_binary and schema.positive is None:
        return replace(schema, task=task.name), "a number to predict"

    if len(counts) > 2:
        raise InputError(
            f"{location}: a binary label has two values, but this one has {format_list(counts)}; reduce them to two, "
            f"or give {format_option('task', MULTICLASS.name)}, "
            f"or use numbers and {format_option('task', REGRESSION.name)}"
        )
    is_shared = shared_positive is not None and _normalize_class(shared_positive) in counts
    positive, reason = _choose_positive_class(
        counts, schema.positive or (shared_positive if is_shared else None), location
    )
    [negative] = counts.keys() - {positive}
    for value, count in counts.items():
        if count < 2:
            raise InputError(f"{location}: only one row is {quote_value(value)}; training needs two of each class")
    explanation = f" because it is {reason} ({format_option('positive')} changes that)" if reason else ""
    note = f"{quote_value(positive)} is positive{explanation}, in {counts[positive] / counts.total():.1%} of the rows"
    return replace(schema, task=BINARY.name, positive=positive, negative=negative), note


def _choose_task(counts: Counter[str], schema: FeatureSchema) -> Task:
    """Returns the task for a label with those classes. A few outliers among two do not make it multiclass."""
    if len(counts) > 2 and sum(count for value, count in counts.items() if _is_number(value)) > counts.total() / 2:
        return REGRESSION
    other_count = counts.total() - sum(count for _, count in counts.most_common(2))
    return (
        MULTICLASS
        if other_count > max(counts.total() * MAX_OUTLIER_FRACTION, 1) and schema.positive is None
        else BINARY
    )


def _sort_classes(counts: Counter[str], spellings: Mapping[str, str], location: str) -> tuple[str, ...]:
    """Returns the most frequent spelling of each class, in numeric or else alphabetical order."""
    if len(counts) > MAX_CLASSES:
        raise InputError(
            f"{location} has more than {MAX_CLASSES} classes; merge the rare ones, or to predict items leave out "
            f"{format_option('label')} and give {format_option('user')} and {format_option('item')}"
        )
    values = sorted(counts)
    with suppress(ValueError):
        values = sorted(counts, key=float)
    return tuple(spellings[value] for value in values)


def _count_classes(table: Table, label: str, *, allows_missing: bool) -> tuple[Counter[str], dict[str, str]]:
    """Returns the row count and the most frequent spelling of over `MAX_CLASSES` classes, the most frequent ones."""
    text_sql, class_sql = table.get_column_sql(label), build_label_class_sql(table.get_numeric_sql(label))
    with connect_database([table]) as database:
        rows = database.execute(f"""
            SELECT {class_sql} AS class, sum(row_count) AS class_count,
                arg_min(trim({text_sql}), (-row_count, {text_sql}))
            FROM (SELECT {text_sql}, count(*) AS row_count FROM {table.relation_sql} GROUP BY ALL)
            GROUP BY class ORDER BY class IS NULL DESC, class_count DESC, class
            LIMIT {MAX_CLASSES + 2}""").fetchall()
    if not rows:
        raise InputError(f"{table.name} has a header but no rows; give a file with data in it")
    counts = Counter({value: count for value, count, _ in rows})
    # Among numbers, or yes and no, `NA` is a missing value. Next to `click`, `none` is a class.
    is_standard_pair = any(counts.keys() >= set(pair) for pair in STANDARD_CLASS_PAIRS)
    has_missing_tokens = is_standard_pair or any(map(_is_number, counts))
    missing_tokens = [value for value in counts if value in MISSING_TOKENS and has_missing_tokens]
    if (None in counts or missing_tokens) and not allows_missing:
        conditions = [f"{class_sql} IS NULL", *(f"{class_sql} = {quote_literal(token)}" for token in missing_tokens)]
        message = "is not a valid label; give every row a label, or remove the row"
        raise_first_invalid_value(table, [Cast(label, class_sql, " OR ".join(conditions), message)])
    for value in [None, *missing_tokens]:
        del counts[value]
    return counts, {value: spelling for value, _, spelling in rows}


def _normalize_class(value: str) -> str:
    with connect_database() as database:
        return database.execute(f"SELECT {build_label_class_sql(quote_literal(value))}").fetchall()[0][0]


def _reject_outlier_labels(tables: Sequence[Table], label: str, counts: Counter[str]) -> None:
    """Rejects a few other values among a standard pair, so that a typo or a row of totals does not imply regression."""
    for positive, negative in STANDARD_CLASS_PAIRS:
        outlier_count = counts.total() - counts[positive] - counts[negative]
        if counts[positive] and counts[negative] and 0 < outlier_count <= max(counts.total() * MAX_OUTLIER_FRACTION, 1):
            message = (
                f"is neither {positive!r} nor {negative!r}, as most labels are; "
                f"correct it, or give {format_option('task')}"
            )
            for table in tables:
                class_sql = build_label_class_sql(table.get_numeric_sql(label))
                invalid_sql = f"{class_sql} NOT IN {positive, negative} AND NOT {build_is_missing_sql(class_sql)}"
                raise_first_invalid_value(table, [Cast(label, class_sql, invalid_sql, message)])


def _choose_positive_class(counts: Counter[str], requested_positive: str | None, location: str) -> tuple[str, str]:
    """Returns the positive class, and the reason for it if neither the user nor a convention determines it."""
    if requested_positive is not None:
        if (positive := _normalize_class(requested_positive)) not in counts:
            raise InputError(
                f"{location}: no label is {quote_value(requested_positive)}; "
                f"set {format_option('positive')} to one of {format_list(counts)}"
            )
        return positive, ""
    for positive, negative in STANDARD_CLASS_PAIRS:
        if counts.keys() == {positive, negative}:
            return positive, ""
    for positive, negative in permutations(counts):
        if (positive, negative) in ANTONYM_PAIRS or re.fullmatch(NEGATION_PREFIX + re.escape(positive), negative):
            return positive, ""
    with suppress(ValueError):
        return max(counts, key=lambda value: float(value.replace(",", "."))), "the larger number"
    return min(sorted(counts, reverse=True), key=counts.__getitem__), "the rarer value"


def _is_number(text: str | None) -> bool:
    try:
        float((text or "").replace(",", ""))  # The label's cast reports an ambiguous comma later.
    except ValueError:
        return False
    return text != "nan"
