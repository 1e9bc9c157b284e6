"""Decodes and validates text files, and exposes them to DuckDB's CSV reader."""

import gzip
import io
import os
import tempfile
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from fmzoo.core.errors import InputError, format_option
from fmzoo.tables.formats.dialect import Dialect, Irregularities
from fmzoo.tables.table import MAX_LINE_BYTES, Database, Table, describe_invalid_utf8, quote_literal, quote_path

# Format detection reads `MAX_HEAD_LINES` lines. After `MIN_HEAD_LINES`, it also stops at `MAX_HEAD_CHARACTERS`.
MIN_HEAD_LINES = 21
MAX_HEAD_LINES = 2000
MAX_HEAD_CHARACTERS = 2**20


def is_gzip(path: Path) -> bool:
    """Returns whether the file starts with gzip's magic bytes."""
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


@contextmanager
def open_binary(path: Path) -> Iterator[Any]:
    """Opens a file for binary reading, and decompresses it if it is gzip.

    Raises:
        InputError: If permission is denied, or the gzip stream turns out to be corrupt.
    """
    try:
        with gzip.open(path) if is_gzip(path) else path.open("rb") as file:
            yield file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a corrupt or truncated gzip file ({error}); copy it again") from None
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None


def _is_misdecoded_utf8(text: str, encoding: str) -> bool:
    """Detects UTF-8 that was decoded as `encoding`. Non-ASCII text in another encoding is almost never valid UTF-8."""
    try:
        return not text.isascii() and text.encode(encoding).decode("utf-8-sig") != text
    except UnicodeError:
        return False


class TextFile:
    """A text file, optionally compressed with gzip.

    Attributes:
        path: The file.
        encoding: Its declared encoding, or None for UTF-8.
        head_lines: Its first lines, with their line endings, for format detection.

    Raises:
        InputError: If the first lines are too long or are not in `encoding`.
    """

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.encoding = encoding
        self.head_lines = self._read_head_lines()
        if encoding and _is_misdecoded_utf8("".join(self.head_lines), encoding):
            raise InputError(f"{path} is UTF-8 text, but its declared encoding is {encoding}; set that to utf-8")

    def create_table(self, header: list[str], dialect: Dialect) -> Table:
        """Returns the file as a table with the columns `header`. A separator-only line is a row of NULLs.

        The full scan of the file is deferred until the table is first queried.
        """
        types_sql = ", ".join(f"c{index}: 'VARCHAR'" for index in range(len(header)))
        view_name = f"text_{id(self)}"
        quote = '"' if dialect.is_quoted else ""
        prepare_file = cache(lambda: self._prepare_file(dialect))

        def create_view(database: Database) -> None:
            path, _ = prepare_file()
            # Each default that is overridden here silently drops or alters values.
            database.execute(f"""CREATE VIEW {view_name} AS FROM read_csv({quote_path(path)}, columns={{{types_sql}}},
                compression='{"gzip" if is_gzip(path) else "none"}', auto_detect=false, header=false,
                skip={dialect.skipped_line_count}, delim={quote_literal(dialect.separator)}, quote='{quote}',
                escape='{quote}', comment='', hive_partitioning=false, strict_mode=true,
                max_line_size={MAX_LINE_BYTES}, buffer_size={4 * MAX_LINE_BYTES})""")

        def get_unfiltered_relation() -> str | None:
            """Returns the view that includes separator-only lines, or None if the file has no such line."""
            _, irregularities = prepare_file()
            return view_name if irregularities.has_separator_only_lines else None

        return Table(str(self.path), header, view_name, [create_view], get_unfiltered_relation=get_unfiltered_relation)

    def _prepare_file(self, dialect: Dialect) -> tuple[Path, Irregularities]:
        """Returns the path for DuckDB and its scan: a normalized UTF-8 copy if it would reject or misread the file."""
        irregularities = None if self.encoding else self._scan_file(self.path, dialect)
        escape_quotes = False
        if dialect.is_quoted and (irregularities is None or irregularities.has_stray_quotes):
            line_number = dialect.find_stray_quote(self._read_lines())
            # A TSV file often uses no quoting. In a CSV file, a field with a separator would be read as two fields.
            escape_quotes = dialect.separator == "\t" and line_number is not None
            if line_number and not escape_quotes:
                raise InputError(
                    f"{self.path}, line {line_number}: a quote is not closed on its line, so the following rows would "
                    "be read as one field; close it, or double a quote that is part of the text"
                )
        if irregularities and not (irregularities.needs_rewrite or escape_quotes):
            return self.path, irregularities
        copy_path = self._write_copy(dialect.rewrite_lines(self._read_lines(), escape_quotes=escape_quotes))
        return copy_path, self._scan_file(copy_path, dialect)

    def _scan_file(self, path: Path, dialect: Dialect) -> Irregularities:
        """Finds irregular lines. Rejects truncated gzip and overlong lines, at which DuckDB may stop silently."""
        irregularities, partial_line = Irregularities(), b""
        with open_binary(path) as file:
            while block := file.read(MAX_LINE_BYTES // 2):
                block = partial_line + block
                line_ending = b"\n" if b"\n" in block else b"\r"
                first_line_length = block.find(line_ending) if line_ending in block else len(block)
                if first_line_length > MAX_LINE_BYTES:
                    # This raises with the line number, unless the line is too long in bytes but not in characters.
                    deque(self._read_lines(), maxlen=0)
                    raise InputError(f"{self.path} has a line longer than {MAX_LINE_BYTES:,} bytes; shorten it")
                partial_line_start = block.rfind(line_ending) + 1
                dialect.scan_block(block[:partial_line_start], irregularities)
                partial_line = block[partial_line_start:]
        dialect.scan_block(partial_line, irregularities)
        return irregularities

    def _write_copy(self, lines: Iterable[str]) -> Path:
        """Writes `lines` to a temporary UTF-8 file, which is deleted when this object is garbage-collected."""
        descriptor, copy_path = tempfile.mkstemp(self.path.name[-100:])
        weakref.finalize(self, Path(copy_path).unlink, missing_ok=True)
        with os.fdopen(descriptor, "w", encoding="utf-8", newline="") as file:
            file.writelines(lines)
        return Path(copy_path)

    def _read_head_lines(self) -> list[str]:
        lines, character_count = [], 0
        for line in self._read_lines():
            lines.append(line)
            character_count += len(line)
            if len(lines) == MAX_HEAD_LINES or (character_count > MAX_HEAD_CHARACTERS and len(lines) >= MIN_HEAD_LINES):
                break
        return lines

    def _read_lines(self) -> Iterator[str]:
        """Yields the decoded lines with their line endings, and without a byte order mark.

        Raises:
            InputError: If a line is too long, or cannot be decoded.
        """
        with open_binary(self.path) as file:
            stream = io.TextIOWrapper(file, self.encoding or "utf-8", newline="")
            try:
                for line_number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES + 1), ""), 1):
                    if len(line) > MAX_LINE_BYTES:
                        raise InputError(
                            f"{self.path}, line {line_number}: longer than {MAX_LINE_BYTES:,} bytes; shorten it"
                        )
                    if line_number == 1 and "\0" in line:  # UTF-16 without a byte order mark can be valid UTF-8.
                        raise UnicodeError
                    yield line.removeprefix("\ufeff") if line_number == 1 else line
            except UnicodeError:
                if not self.encoding:
                    raise InputError(f"{self.path} is {describe_invalid_utf8()}") from None
                raise InputError(
                    f"{self.path} is not {self.encoding} text; correct {format_option('encoding')}"
                ) from None
