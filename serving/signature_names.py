"""The signature names and request limits that an export and its callers share. Imports no framework."""

from collections.abc import Sequence

DEFAULT = "serving_default"
EXAMPLES, CLASSIFY, REGRESS = "predict_examples", "classify", "regress"
RANK, QUERY_TOWER, CANDIDATE_TOWER = "rank", "context_part", "item_part"
EXPLAIN, FIELD_EMBEDDINGS, SCHEMA = "explain", "vectors", "declaration"
DIAGNOSE = "diagnose"
PREDICT_BY_KEY, RECOMMEND, RECOMMEND_FROM_HISTORY, SIMILAR = (
    "predict_by_key",
    "recommend",
    "recommend_from_history",
    "similar",
)
RANKED_LABEL_INPUT = "rank_by"  # Of `recommend`, with several labels.

MAX_EXPLAINED_FIELDS = 200  # For one logit. The number of pairwise terms is quadratic in the number of fields.
MAX_REQUEST_ROWS = 100_000
MAX_LIST_REQUESTS, MAX_LIST_ITEMS = 1000, 100  # The rows of a request for lists of items, and the length of each list.
MAX_RESPONSE_VALUES = 2**24  # Rows times terms, in a response of `explain`.


def format_term_name(term: tuple[int, ...] | str, field_names: Sequence[str]) -> str:
    """Returns the name of a logit term, such as "user x item". `term` has indices into `field_names`, or is a name."""
    if isinstance(term, str):
        return term
    name = " x ".join(field_names[index] for index in term)
    return f"{name} (column)" if name in ("score", "bias", "network") else name  # An explanation reserves these.
