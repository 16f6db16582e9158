"""Decompression and decoding of the text files that users supply: tables, scenarios and networks."""

import codecs
import gzip
import io
from itertools import filterfalse
from pathlib import Path

lazy import chardet

from prmdb.errors import QuestionError
from prmdb_sql.option_names import format_option

UTF_8, WINDOWS_1252 = "utf-8-sig", "cp1252"
_CANDIDATE_ENCODINGS = ("utf-8", UTF_8, "utf-16", WINDOWS_1252)
_BLOCK_BYTES = 2**20


def strip_gzip_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def open_binary(path: Path) -> io.BufferedReader | gzip.GzipFile:
    """Open `path` for reading, and decompress it if its suffix is `.gz`."""
    return path.open("rb") if path == strip_gzip_suffix(path) else gzip.open(path)


def resolve_encoding(path: Path, encoding: str | None) -> str:
    """Return the codec for the file `path`: the user's `encoding` if set, and otherwise chardet's choice."""
    if encoding is None:
        with open_binary(path) as file:
            # An ASCII block is no evidence for any encoding, so the sample is the first other block of whole lines.
            sample = next(filterfalse(bytes.isascii, iter(lambda: file.read(_BLOCK_BYTES) + file.readline(), b"")), b"")
        if sample:
            encoding = chardet.detect(sample, max_bytes=len(sample), include_encodings=_CANDIDATE_ENCODINGS)["encoding"]
    return normalize_encoding(encoding or UTF_8)


def normalize_encoding(encoding: str) -> str:
    """Return Python's name for the text encoding `encoding`. The codec for UTF-8 skips a byte order mark."""
    try:
        "".encode(encoding)
    except LookupError, TypeError, ValueError:
        fix = "use a name such as utf-8, windows-1252, utf-16-le or shift_jis"
        raise QuestionError(format_option("encoding"), f"{encoding!r} is not a text encoding", fix) from None
    name = codecs.lookup(encoding).name
    return UTF_8 if name == "utf-8" else name


def format_encoding_fix() -> str:
    return f"name its encoding, as in {format_option('encoding', 'utf-16-le')}, or save it as UTF-8"
