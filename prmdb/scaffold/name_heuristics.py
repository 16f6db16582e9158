"""Heuristics on English column names and values: key affixes, plurals, ordinal scales and boolean labels."""

import re
from collections.abc import Collection
from functools import lru_cache

from prmdb.source.csv.formats import MISSING_VALUE_MARKERS

NUMBER_SUFFIXES = ("no", "nr", "num", "number")
KEY_SUFFIXES = ("id", "key", "code", "uuid", "guid", "pk", "fk", *NUMBER_SUFFIXES)
# Not `num` or `no`, which start the name of a count.
_KEY_PREFIXES = ("id", "code", "cod", "uuid", "pk", "fk")
# Each scale is in ascending order. Labels joined by / are synonyms for one level.
_ORDINAL_SCALES = (
    "no, perhaps/maybe/unsure, yes",
    "strongly disagree, disagree, somewhat disagree, neutral/neither agree nor disagree, somewhat agree, agree, "
    "strongly agree",
    "very dissatisfied, dissatisfied, neutral, satisfied, very satisfied",
    "terrible/awful, very poor/very bad, poor/bad, fair/average/ok/okay, good, very good/great, excellent",
    "none, very low, low, medium/mid/moderate, high, very high",
    "never, rarely/seldom, sometimes, often, usually, always",
    "small, medium, large",
)
_BOOLEAN_LABEL_PAIRS = (
    ("false", "true"),
    ("0", "1"),
    ("no", "yes"),
    ("n", "y"),
    ("f", "t"),
    ("wrong", "right"),
    ("wrong", "correct"),
    ("incorrect", "correct"),
    ("fail", "pass"),
    ("failed", "passed"),
)


@lru_cache(maxsize=4096)
def split_words(name: str) -> tuple[str, ...]:
    """Split `name` into lowercase words. `HomeTeamID`, `home_team_id` and `home team id` give the same result."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return tuple(re.findall(r"[^\W_]+", spaced.lower()))


def make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def is_key_name(name: str) -> bool:
    return get_stem_words(name) != split_words(name)


def is_year_name(name: str) -> bool:
    """Return whether `name` is that of a year, such as `season` or `yearID`. It is a number even as part of a key."""
    return get_stem_words(name) in (("year",), ("yr",), ("season",))


def get_stem_words(name: str) -> tuple[str, ...]:
    """Return the words of `name` without a key prefix or suffix, such as `id`."""
    words = split_words(name)
    if words and words[0] in _KEY_PREFIXES:
        words = words[1:]
    return words[:-1] if words and words[-1] in KEY_SUFFIXES else words


def get_singular_forms(word: str) -> set[str]:
    """Return `word` and every word of which it could be the plural."""
    suffixes = (
        ("s", ""),
        ("es", ""),
        ("ies", "y"),
        ("ves", "f"),
        ("men", "man"),
        ("people", "person"),
        ("children", "child"),
    )
    return {word, *(word.removesuffix(plural) + singular for plural, singular in suffixes if word.endswith(plural))} - {
        ""
    }


def is_missing(text: str) -> bool:
    return text in MISSING_VALUE_MARKERS or not text.strip()


def sort_by_ordinal_scale(texts: Collection[str]) -> list[str] | None:
    """Return `texts` in ascending order if they are distinct levels of one known ordinal scale, or else None."""
    for scale in _ORDINAL_SCALES:
        levels = {word: rank for rank, level in enumerate(scale.split(", ")) for word in level.split("/")}
        ranks = {text: levels.get(" ".join(split_words(text)), -1) for text in texts}
        if -1 not in ranks.values() and len(set(ranks.values())) == len(texts):
            return sorted(texts, key=ranks.__getitem__)
    return None


def find_boolean_labels(texts: Collection[str]) -> tuple[str, str] | None:
    """Return the known lowercase (false, true) label pair that contains all of `texts`, or None."""
    return next((pair for pair in _BOOLEAN_LABEL_PAIRS if {text.lower() for text in texts} <= set(pair)), None)
