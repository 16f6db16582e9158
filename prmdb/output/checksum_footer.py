"""A checksum in the last line of a generated file, which shows whether the file has been edited."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_FOOTER_TEXT = "may replace this while its checksum holds"
_FOOTER_PATTERN = re.compile(rf"^# prmdb \w+ {_FOOTER_TEXT}: \w+\r?$\n?", re.MULTILINE)
_TAIL_BYTES, _BLOCK_BYTES = 200, 2**20


class ChecksumFooter(NamedTuple):
    """The last line of `path`: a comment with `command` and a checksum of that file and `companion_paths`."""

    command: str
    path: Path
    companion_paths: Sequence[Path] = ()
    comment_prefix: str = "#"

    @property
    def _prefix(self) -> str:
        return f"{self.comment_prefix} prmdb {self.command} {_FOOTER_TEXT}: "

    def add_footer(self, content: bytes) -> bytes:
        """Return `content` with the footer appended. The companion files must already be written."""
        newline = b"\r\n" if b"\r\n" in content else b"\n"
        content += newline * (not content.endswith(b"\n"))
        return content + self._prefix.encode() + self._compute_checksum([content]) + newline

    def append_to_file(self, temp_path: Path) -> None:
        """Append the footer to the file `temp_path`, which must end in a line feed, without loading it into memory."""
        line = self._prefix.encode() + self._compute_checksum(_read_blocks(temp_path, temp_path.stat().st_size)) + b"\n"
        with temp_path.open("ab") as file:
            file.write(line)

    def matches_files(self) -> bool:
        """Return whether the file `path` ends with the checksum of the files' current contents."""
        if not self.path.exists():
            return False
        with self.path.open("rb") as file:
            start, tail = file.seek(max(self.path.stat().st_size - _TAIL_BYTES, 0)), file.read()
        tail_content, marker, stored_checksum = tail.rpartition(self._prefix.encode())
        return bool(marker) and stored_checksum.splitlines() == [
            self._compute_checksum(_read_blocks(self.path, start + len(tail_content)))
        ]

    def _compute_checksum(self, blocks: Iterable[bytes]) -> bytes:
        checksum = hashlib.sha256()
        for block in blocks:
            checksum.update(block)
        for companion in filter(Path.is_file, self.companion_paths):
            with companion.open("rb") as file:
                checksum.update(hashlib.file_digest(file, "sha256").digest())
        return checksum.hexdigest()[:16].encode()


def _read_blocks(path: Path, byte_count: int) -> Iterator[bytes]:
    """Yield the first `byte_count` bytes of the file `path`, in blocks."""
    with path.open("rb") as file:
        yield from (file.read(min(_BLOCK_BYTES, byte_count - start)) for start in range(0, byte_count, _BLOCK_BYTES))


def strip_footer(model_text: str) -> str:
    """Remove any checksum footer from `model_text`, so that a model derived from it does not inherit the footer."""
    return _FOOTER_PATTERN.sub("", model_text)
