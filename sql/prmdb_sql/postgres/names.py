"""Shortening identifiers to PostgreSQL's limit of 63 bytes."""

import hashlib
from collections import Counter
from collections.abc import Sequence

MAX_IDENTIFIER_BYTES = 63


def truncate_name(name: str, max_bytes: int = MAX_IDENTIFIER_BYTES) -> str:
    """Truncate `name` as PostgreSQL truncates a long identifier, in definitions and in queries."""
    return name.encode()[:max_bytes].decode(errors="ignore")


def abbreviate_name(name: str) -> str:
    """Return `name` if it fits, and otherwise its prefix and suffix around a hash of the full name."""
    encoded_name = name.encode()
    if len(encoded_name) <= MAX_IDENTIFIER_BYTES:
        return name
    digest = hashlib.sha256(encoded_name).hexdigest()[:8]
    return f"{truncate_name(name, 34)}_{digest}_{encoded_name[-19:].decode(errors='ignore')}"


def shorten_names(names: Sequence[str]) -> list[str]:
    """Truncate `names`, but abbreviate all those that would collide, or a query for one would silently read another."""
    prefix_counts = Counter(map(truncate_name, names))
    return [truncate_name(name) if prefix_counts[truncate_name(name)] == 1 else abbreviate_name(name) for name in names]
