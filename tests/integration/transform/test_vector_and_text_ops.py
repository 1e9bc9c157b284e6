"""The graph's words and vectors, against plain Python and against the reader's validation."""

import itertools
import json
import unicodedata

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st

from fmzoo.tables.casts import build_vector_cast
from fmzoo.tables.sources import open_table
from fmzoo.tables.table import connect_database
from fmzoo.transform.text_ops import MAX_WORD_COUNT, split_words
from fmzoo.transform.vector_ops import MAX_Z_SCORE, encode_vectors, parse_vectors

VECTOR_FORMATS = [
    json.dumps,
    lambda vector: "|".join(map(str, vector)),
    lambda vector: "{" + ";".join(f"{number:.18e}" for number in vector) + "}",
    lambda vector: "[ " + "\n  ".join(map(str, vector)) + " ]",
]


def split_to_strings(*texts):
    return [[word.decode() for word in words] for words in split_words(tf.constant(texts)).to_list()]


@given(st.lists(st.text("aZÉßЖд9٣e\u0301कि -'|,\n\t\u00a0🙂\0"), min_size=1))
def test_words_are_the_lowercase_runs_of_letters_marks_and_digits(texts):
    def split_slowly(text):
        runs = itertools.groupby(text.lower(), lambda character: unicodedata.category(character)[0] in "LMN")
        return ["".join(run) for is_word, run in runs if is_word] or [""]

    assert split_to_strings(*texts) == list(map(split_slowly, texts))


def test_unspaced_invalid_and_long_texts_have_defined_words():
    assert split_to_strings("iPhone15の新色", b"ab\xffcd") == [["iphone15", "の", "新", "色"], ["ab\ufffdcd"]]
    words = list(map(str, range(2 * MAX_WORD_COUNT)))
    assert split_to_strings(" ".join(words), "end") == [words[:MAX_WORD_COUNT], ["end"]]


@given(st.lists(st.lists(st.floats(-1e38, 1e38), min_size=3, max_size=3)), st.sampled_from(VECTOR_FORMATS))
def test_vectors_are_parsed_exactly(vectors, format_vector):
    strings = tf.constant(["", *map(format_vector, vectors * 2)])
    np.testing.assert_array_equal(parse_vectors(strings, "x", 3), [[np.nan] * 3, *vectors * 2])


@given(st.lists(st.sampled_from(["1", "-2.5", "e3", "e999", "nan", "x", "0" * 31, *"|, ;[]\v"]), max_size=6))
@example(["1", "|", "-2.5"])
@example(["1", "|", "|", "1", " "])
@example(["1", "|", "0" * 31])
@example(["1", "|", "0" * 31, "1"])
@example(["nan", ",", "nan"])
@example(["1", ",", "nan"])
def test_the_reader_and_the_graph_accept_the_same_vectors(parts):
    text = "".join(["[", *parts, "]"])
    table = open_table(pd.DataFrame({"x": [text]}))
    cast = build_vector_cast(table, "x", 2)
    with connect_database([table]) as database:
        [(value, is_invalid)] = database.sql(
            f"SELECT {cast.value_sql}, {cast.invalid_sql} FROM {table.relation_sql}"
        ).fetchall()
    if is_invalid:
        with pytest.raises(tf.errors.InvalidArgumentError, match="of x is not a vector of 2 finite numbers"):
            parse_vectors(tf.constant([text]), "x", 2)
    else:
        assert np.isnan(parse_vectors(tf.constant([text]), "x", 2)).all() == (value is None)


def test_entries_are_clipped_z_scores_and_a_missing_vector_has_one():
    vectors = tf.constant([[3, 7, 1e9, 1e9 + 1], [np.nan] * 4, [-1, 8, 0, 1e9]], tf.float64)
    moments = tf.constant([[1, 7, 0, 1e9], [2, 0, 1, 4]], tf.float64)
    indices, values = encode_vectors(vectors, moments, range(10, 14), missing_index=2)
    assert indices.to_list() == [[10, 11, 12, 13], [2], [10, 11, 12, 13]]
    np.testing.assert_allclose(values, [0.5, 0, MAX_Z_SCORE / 2, 0.125, 1, -0.5, 0, 0, 0])
