"""The size of a memory limit, and the headroom that planned work leaves in it."""

import re

from prmdb_sql.errors import DatabaseError
from prmdb_sql.option_names import format_option

_SIZE_PATTERN = re.compile(r"\s*(\d{1,12}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(ib|b)?|b)\s*")
# The part of a memory limit that is left for what no estimate counts: result buffers, temporary arrays, and freed pages
# that the allocators retain. It never reduces a share below `_MIN_REDUCED_BYTES`.
_HEADROOM_FRACTION, _MAX_HEADROOM_BYTES, _MIN_REDUCED_BYTES = 0.45, 450_000_000, 200_000_000


def parse_memory_limit(memory_limit: str) -> int:
    """Convert a size such as 500MB or 2GiB to bytes."""
    size_match = _SIZE_PATTERN.fullmatch(str(memory_limit).lower())
    if not size_match or not float(size_match[1]):
        raise DatabaseError(
            format_option("memory_limit"),
            f"{memory_limit!r} is not a size",
            "use a positive number and a unit, as in 500MB or 2GB",
        )
    return int(float(size_match[1]) * (1024 if size_match[3] == "ib" else 1000) ** " kmgt".index(size_match[2] or " "))


def subtract_headroom(share_bytes: int, limit_bytes: int) -> int:
    """Return how much of `share_bytes` to plan for in work that can spill or be split, under `limit_bytes` in total."""
    headroom_bytes = min(int(_HEADROOM_FRACTION * limit_bytes), _MAX_HEADROOM_BYTES)
    return max(share_bytes - headroom_bytes, min(share_bytes, _MIN_REDUCED_BYTES))
