"""Heuristics on a column's name, for the cases in which its values do not determine its meaning."""

import re

TIME_WORDS = {"time", "timestamp", "datetime", "unixtime", "date", "epoch", "ts", "at"}
PERIOD_NAMES = {"day", "week", "date", "dt", "ts", "timestamp"}
ID_WORDS = {"idx", "key", "sku", "asin", "isbn", "code"}
ID_SUFFIX = re.compile(r"(?!(.*paid|.*valid|bid|grid|android|covid|liquid|fluid|acid|hybrid|solid|rapid)$).*id")
NUMBER_WORDS = {"no", "nr", "number"}
ROW_WORDS = {*NUMBER_WORDS, "row", "index", "seq", "unnamed", "impression", "event", "order", "record", "line"}
ENTITY_WORD = re.compile(
    "user|item|product|movie|film|customer|account|member|article|ad|campaign|video|song|track|artist|book|shop|store"
    "|seller|merchant|listing|app|site|author|game"
)
QUANTITY_WORD = re.compile(
    "count|num|n|total|sum|amount|price|cost|fee|rate|score|size|length|age|rank|position|distance|duration|time"
    "|(second|minute|hour|day|week|month|year|view|click)s?"
)
# Dates that are attributes of a user or an item, rather than the time of the event.
ATTRIBUTE_DATE_WORDS = {"birth", "birthday", "birthdate", "dob", "born", "expiry", "expires"}
LIST_WORDS = {"ids", "list", "tags", "genres", "categories", "items", "labels", "keywords", "topics", "history"}
VERSION_WORDS = {"version", "ver", "release", "build", "sdk", "os"}


def split_words(name: str) -> list[str]:
    """Returns the lowercase words of `name`: `createdAt` and `created_at` both give `created` and `at`."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def has_timestamp_name(name: str) -> bool:
    """Returns whether `name` suggests a point in time, such as `created_at` but not `date_id`."""
    words = set(split_words(name))
    return bool(words & TIME_WORDS) and "id" not in words


def has_period_name(name: str) -> bool:
    """Returns whether `name` suggests the time period of a log's rows, such as `day` or `dt`."""
    return name.lower() in PERIOD_NAMES


def has_attribute_date_name(name: str) -> bool:
    """Returns whether `name` suggests a date that is not the event's, such as `birth_date`."""
    return bool(set(split_words(name)) & ATTRIBUTE_DATE_WORDS)


def has_id_name(name: str) -> bool:
    """Returns whether `name` suggests an id, such as `item_id`, `listingid`, `sku`, `product` or `customer_no`."""
    words = split_words(name) or [""]
    is_entity = ENTITY_WORD.fullmatch(words[0]) and set(words[1:]) <= NUMBER_WORDS
    has_id_prefix = words[0] == "id" and not has_quantity_name(name)
    return bool(words[-1] in ID_WORDS or ID_SUFFIX.fullmatch(words[-1]) or has_id_prefix or is_entity)


def has_row_id_name(name: str) -> bool:
    """Returns whether `name` suggests an id or a row number, such as `impression` or `line_no`."""
    return has_id_name(name) or bool(set(split_words(name)[-1:]) & ROW_WORDS)


def has_quantity_name(name: str) -> bool:
    """Returns whether `name` suggests a count or a measurement, such as `num_clicks` or `price`."""
    return any(map(QUANTITY_WORD.fullmatch, split_words(name)))


def has_list_name(name: str) -> bool:
    """Returns whether `name` suggests a list, such as `item_ids` or `genres`."""
    return bool(set(split_words(name)[-1:]) & LIST_WORDS)


def has_version_name(name: str) -> bool:
    """Returns whether `name` suggests a version number, such as `app_version`."""
    return bool(set(split_words(name)) & VERSION_WORDS)
