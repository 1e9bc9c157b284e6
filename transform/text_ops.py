"""The graph operations that split free text into words."""

import tensorflow as tf

MAX_WORD_COUNT = 256  # Training pads every list to the longest.
WORD_SEPARATOR = r"[^\pL\pM\pN]+"
# Chinese and Japanese have no spaces, so each character counts as a word.
UNSPACED_CHARACTER = r"[\p{Han}\p{Hiragana}\p{Katakana}]\pM*"


def split_words(texts: tf.Tensor) -> tf.RaggedTensor:
    """Returns the first `MAX_WORD_COUNT` words of each of `texts`: its lowercase runs of letters, marks and digits.

    A text without any gets one empty word, which maps to its field's missing-value row.
    """
    texts = tf.strings.regex_replace(texts, UNSPACED_CHARACTER, r" \0 ")
    texts = tf.strings.strip(tf.strings.regex_replace(texts, WORD_SEPARATOR, " "))
    texts = tf.strings.lower(texts, encoding="utf-8")  # After the separators are replaced, since it stops at a NUL.
    words = tf.strings.split(texts, " ")
    text_ids = words.value_rowids()
    positions = tf.range(tf.size(text_ids, tf.int64)) - tf.gather(words.row_starts(), text_ids)
    retained = tf.where(positions < MAX_WORD_COUNT)[:, 0]
    return tf.RaggedTensor.from_value_rowids(
        tf.gather(words.values, retained), tf.gather(text_ids, retained), words.nrows(), validate=False
    )
