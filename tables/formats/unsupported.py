"""Detects unsupported files by their magic bytes, so that the error can name the format."""

import re
from pathlib import Path

from fmzoo.core.errors import InputError

SIGNATURE_BYTES = 512
CONVERT_HINT = "save its table as CSV or Parquet"
DECOMPRESS_HINT = "decompress it, or compress it with gzip"
# Maps a regular expression for a file's first bytes to the format's name and the fix.
UNSUPPORTED_FORMATS = {
    rb"PK\x03\x04": ("a workbook (xlsx) or a zip archive", CONVERT_HINT),
    rb"\xd0\xcf\x11\xe0": ("a workbook (xls)", CONVERT_HINT),
    rb"\x28\xb5\x2f\xfd": ("compressed with zstd", DECOMPRESS_HINT),
    rb"BZh\d1AY&SY": ("compressed with bzip2 (bz2)", DECOMPRESS_HINT),
    rb"\xfd7zXZ": ("compressed with xz", DECOMPRESS_HINT),
    rb"\x04\x22\x4d\x18": ("compressed with LZ4", DECOMPRESS_HINT),
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar[\x00 ]": ("a 7z, rar or tar archive", "extract it"),
    rb"ARROW1\x00|FEA1[\x00-\x1f]|\xff\xff\xff\xff": ("a Feather (Arrow IPC) file", CONVERT_HINT),
    rb"ORC[\x00-\x08\x0a\x11]": ("an ORC file", CONVERT_HINT),
    rb"Obj\x01": ("an Avro file", CONVERT_HINT),
    rb"SQLite format 3\x00": ("a SQLite database", CONVERT_HINT),
    rb"\x89HDF": ("an HDF5 file", CONVERT_HINT),
    rb"\x93NUMPY": ("a NumPy array", CONVERT_HINT),
    rb"\x80[\x02-\x05]": ("a Python pickle", CONVERT_HINT),
    rb"""(\xef\xbb\xbf)?\s*\[\s*(\{\s*["'}]|\[|\]\s*$)""": ("a JSON array", CONVERT_HINT),
    rb"""(\xef\xbb\xbf)?\s*\{\s*["']""": ("JSON or JSON Lines", CONVERT_HINT),
}


def validate_regular_file(path: Path) -> None:
    """Raises an `InputError` if `path` is standard input, a pipe, missing, or otherwise not a regular file."""
    if path.name == "-" or str(path) == "/dev/stdin" or path.is_fifo():
        raise InputError(f"{path} is standard input or a pipe, which is not supported; save the rows to a file")
    if not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}; give the path of a table")


def reject_unsupported_format(path: Path, first_bytes: bytes) -> None:
    """Raises an `InputError` that names the format if `first_bytes` match one of `UNSUPPORTED_FORMATS`."""
    for pattern, (format_name, hint) in UNSUPPORTED_FORMATS.items():
        if re.match(pattern, first_bytes, re.DOTALL):
            raise InputError(f"{path} is {format_name}, which is not supported; {hint}")
