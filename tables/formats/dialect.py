"""Finds the irregular lines of a delimited file, and rewrites them for DuckDB's strict parser."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

QUOTED_FIELD = r' *"[^"]*(?:""[^"]*)*"(?!")'
NUMERIC_FIELD = re.compile(r"\s*([+-]?[\d.,]+([eE][+-]?\d+)?)?\s*")
# A quoted field with this many lines that all parse as rows comes from a stray quote, and is not multi-line text.
MIN_STRAY_QUOTE_LINES = 4


@dataclass
class Irregularities:
    """The result of scanning a file's bytes.

    Attributes:
        has_carriage_returns: Whether it has any CR.
        has_non_crlf_endings: Whether it has a CR or an LF that is not part of a CRLF.
        has_separator_only_lines: Whether a line has one empty field for each column.
        has_ragged_blank_lines: Whether any other line consists only of separators and whitespace.
        has_stray_quotes: Whether a quote may be literal text rather than quoting. It can be a false positive.
    """

    has_carriage_returns: bool = False
    has_non_crlf_endings: bool = False
    has_separator_only_lines: bool = False
    has_ragged_blank_lines: bool = False
    has_stray_quotes: bool = False

    @property
    def needs_rewrite(self) -> bool:
        """Whether the file has ragged blank lines or mixed line endings, which DuckDB cannot parse."""
        return self.has_ragged_blank_lines or (self.has_carriage_returns and self.has_non_crlf_endings)


@dataclass(frozen=True)
class Dialect:
    """How the lines of a delimited file split into fields.

    Attributes:
        separator: The field delimiter.
        column_count: The number of fields in a row.
        skipped_line_count: The number of lines before the first row, including the header.
        is_quoted: Whether double quotes enclose fields.
        numeric_indices: The indices of the columns that are numeric in the first rows.
    """

    separator: str
    column_count: int
    skipped_line_count: int
    is_quoted: bool = True
    numeric_indices: tuple[int, ...] = ()

    def scan_block(self, block: bytes, result: Irregularities) -> None:
        """Updates `result` with the irregularities of `block`, which must consist of complete lines."""
        if b"\r" in block:
            result.has_carriage_returns = True
            result.has_non_crlf_endings |= not block.count(b"\r") == block.count(b"\r\n") == block.count(b"\n")
        else:
            result.has_non_crlf_endings |= b"\n" in block
        block, separator = b"\n" + block + b"\n", re.escape(self.separator[0])
        if self.column_count > 1:
            for line in set(re.findall(rf'\n([{separator} \t"]+)\r?(?=\n)'.encode(), block)):
                unquoted_line = line.decode().replace('""', "")
                result.has_separator_only_lines |= unquoted_line == self._separator_only_line
                result.has_ragged_blank_lines |= unquoted_line != self._separator_only_line and b'"' not in line
        if self.is_quoted and not result.has_stray_quotes and b'"' in block:
            # Matches an opening quote that is not closed on its line or, in a TSV file, is closed in mid-field.
            ending = r'\n|"[^"\t\r\n]' if self.separator == "\t" else r"\n"
            pattern = rf'[\n{separator}] *"([^"\n]|"")*({ending})'
            result.has_stray_quotes = pc.match_substring_regex(pa.scalar(block), pattern).as_py()

    def find_stray_quote(self, lines: Iterable[str]) -> int | None:
        """Finds a literal quote that a CSV parser would take as the start of a field that spans several rows.

        Returns:
            The number of its line, from 1; 0 if no field spans lines; None if those that do are multi-line text.
        """
        suspect_line_numbers, multi_line_field_count = [], 0
        for line_number, row_count, are_all_rows in self._iterate_multi_line_fields(lines):
            if are_all_rows and (self.numeric_indices or row_count >= MIN_STRAY_QUOTE_LINES):
                return line_number
            multi_line_field_count += 1
            # Without numeric columns, two lines of two fields each may equally be text that contains a separator.
            if are_all_rows and max(row_count, self.column_count) > 2:
                suspect_line_numbers.append(line_number)
        if not multi_line_field_count:
            return 0
        return suspect_line_numbers[0] if 2 * len(suspect_line_numbers) > multi_line_field_count else None

    def rewrite_lines(self, lines: Iterable[str], *, escape_quotes: bool) -> Iterator[str]:
        """Yields `lines` with LF endings outside quoted fields, and with ragged blank lines made empty.

        With `escape_quotes`, stray quotes are escaped, so that each line is one row.
        """
        is_in_quotes = False
        for line in lines:
            content = line.rstrip("\r\n")
            if not is_in_quotes and self.column_count > 1 and not content.strip(self.separator + " \t"):
                has_all_fields = content.count(self.separator) == self.column_count - 1
                content = self._separator_only_line if has_all_fields else ""
            elif escape_quotes and '"' in line:
                content = self._escape_quotes(content)
            elif self.is_quoted and '"' in line:
                is_in_quotes = self._has_unclosed_quote(line, is_in_quotes)
            yield line if is_in_quotes else content + "\n"

    def _iterate_multi_line_fields(self, lines: Iterable[str]) -> Iterator[tuple[int, int, bool]]:
        """Yields each such field's first line number, non-blank line count, and whether all lines parse as rows."""
        first_line_number, row_count, are_all_rows = 0, 0, True
        for line_number, line in islice(enumerate(lines, 1), self.skipped_line_count, None):
            starts_in_quotes = bool(first_line_number)
            is_in_quotes = self._has_unclosed_quote(line, starts_in_quotes) if '"' in line else starts_in_quotes
            if not (is_in_quotes or starts_in_quotes):
                continue
            first_line_number = first_line_number or line_number
            if line.strip():
                row_count, are_all_rows = row_count + 1, are_all_rows and self._is_row(line)
            if not is_in_quotes:
                yield first_line_number, row_count, are_all_rows
                first_line_number, row_count, are_all_rows = 0, 0, True
        if first_line_number:  # The quote is never closed, so the field is not multi-line text.
            yield first_line_number, MIN_STRAY_QUOTE_LINES, are_all_rows

    def _is_row(self, line: str) -> bool:
        """Returns whether `line` alone has a field for each column, and numbers in the numeric columns."""
        separator = re.escape(self.separator)
        unquoted = re.sub(rf"(?<![^{separator}]){QUOTED_FIELD}(?![^{separator}\r\n])", "", line)
        for fields in (line.split(self.separator), unquoted.split(self.separator)):
            if len(fields) == self.column_count:
                return all(NUMERIC_FIELD.fullmatch(fields[index]) for index in self.numeric_indices)
        return False

    def _escape_quotes(self, line: str) -> str:
        """Quotes each field that starts with a stray quote, if `line` has a field for each column."""

        def escape_field(field: str) -> str:
            is_stray = field.lstrip(" ").startswith('"') and not re.fullmatch(QUOTED_FIELD, field)
            return '"' + field.replace('"', '""') + '"' if is_stray else field

        fields = line.split(self.separator)
        return self.separator.join(map(escape_field, fields)) if len(fields) == self.column_count else line

    def _has_unclosed_quote(self, line: str, starts_in_quotes: bool) -> bool:
        """Returns whether `line` ends inside a quoted field."""
        return not self._balanced_line_pattern.fullmatch('"' + line if starts_in_quotes else line)

    @cached_property
    def _balanced_line_pattern(self) -> re.Pattern[str]:
        """Matches a line that closes all its quoted fields."""
        # A quote opens a field only at its start. Elsewhere it is literal, such as an inch mark.
        separator = re.escape(self.separator[0])
        field = rf'(?:{QUOTED_FIELD}|(?! *"))[^{separator}]*'
        return re.compile(f"{field}(?:{separator}{field})*")

    @property
    def _separator_only_line(self) -> str:
        return self.separator * (self.column_count - 1)
