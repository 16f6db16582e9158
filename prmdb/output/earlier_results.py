"""A cheap test of whether a file with no stored checksum has the layout of a result, and so could equal a new one."""

from pathlib import Path

# Every result has all the column names of one of these groups.
_COLUMN_GROUPS = (
    (b"variable", b"state"),
    (b"probability", b"error"),
    (b"probability", "─".encode()),
    (b"attributes", b"observed", b"unknown"),
    (b"fold", b"rows"),
)
_SAMPLE_BYTES = 2**16


def may_be_result(path: Path) -> bool:
    """Look for column names at the start of the file, and at its end, where Parquet stores them."""
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
        file.seek(max(path.stat().st_size - _SAMPLE_BYTES, len(sample)))
        sample += file.read()
    return sample == b"[]\n" or any(all(name in sample for name in group) for group in _COLUMN_GROUPS)
