"""Interpretation of the texts in a column of outcomes: numbers, booleans, the words of a scale and game results."""

import re
from collections.abc import Collection, Iterable, Mapping

from prmdb.scaffold.name_heuristics import find_boolean_labels, is_missing, sort_by_ordinal_scale
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

# What gradebooks and results files write for an outcome that is not known.
_BLANK_MARKERS = re.compile(
    r"[-–—.?*]+|ex|excused|exempt|abs|absent|missing|skipped|tbd|n/?a|needs (grading|marking)(\(.*\))?|in progress",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"\s*[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d\d?)?\s*%?\s*")
# The labels of a win, a draw and a loss for the first side, in each notation. The first that fits is taken.
_RESULT_NOTATIONS = (
    (("1", "1.0"), ("0.5",), ("0", "0.0")),
    (("1", "1.0"), ("0", "0.0"), ("-1", "-1.0")),
    (("1",), ("x",), ("2",)),
    (("1-0",), ("1/2-1/2", "½-½", "0.5-0.5"), ("0-1",)),
    (("true", "yes"), ("draw",), ("false", "no")),
    (("h", "home"), ("d", "draw", "tie"), ("a", "away")),
    (("w", "win", "won"), ("d", "t", "draw", "tie"), ("l", "loss", "lost")),
    (("white",), ("draw",), ("black",)),
)
_NEUTRAL_NOTATIONS = (("neutral", "home"), ("n", "h"))


def is_blank(text: str) -> bool:
    return is_missing(text) or bool(_BLANK_MARKERS.fullmatch(text.strip()))


def parse_number(text: str) -> float | None:
    """Parse a number that may have a decimal comma or a percent sign. Return None for any other text."""
    return float(text.replace(",", ".").replace("%", "")) if _NUMBER.fullmatch(text) else None


def parse_boolean(text: str) -> bool | None:
    """Parse a word such as `yes` or `wrong`. Return None for any other text."""
    pair = find_boolean_labels([text.strip()])
    return pair and text.strip().lower() == pair[1]


def convert_marks(expression: SqlExpr, texts: Collection[str], prefer_scale: bool) -> SqlExpr | None:
    """Convert the text `expression`, whose values are `texts`, to numbers or to the words of a scale.

    Blank markers become NULL, and boolean words become 0 and 1, unless they form a scale and `prefer_scale` is set.
    Return None if some text is none of these.
    """
    words = [text for text in texts if not is_blank(text) and parse_number(text) is None]
    booleans = {word.strip().lower(): parse_boolean(word) for word in words}
    is_scale = words and sort_by_ordinal_scale([text for text in texts if not is_blank(text)])
    if is_scale and (prefer_scale or None in booleans.values()):
        return _nullify_blanks(expression, texts)
    if None in booleans.values():
        return None
    number = convert_numbers(expression, texts)
    if not words:
        return number
    # The opposite of each word is included, since rows may be added later.
    labels = {
        label: index for word in sorted(booleans) for index, label in enumerate(find_boolean_labels([word]) or ())
    }
    branches = ((build.literal(label), build.literal(index)) for label, index in labels.items())
    return build.case(branches, number, _normalize_text(expression))


def convert_numbers(expression: SqlExpr, texts: Iterable[str]) -> SqlExpr:
    """Convert the text `expression`, whose values are `texts`, to a DOUBLE. What is not a number becomes NULL."""
    texts = list(texts)
    expression = _nullify_blanks(expression, [text for text in texts if text.lower() == "nan"])
    characters = {character for text in texts if parse_number(text) is not None for character in text}
    for character, replacement in ((",", "."), ("%", "")):
        if character in characters:
            expression = build.call("replace", expression, build.literal(character), build.literal(replacement))
    return build.try_cast(expression, "DOUBLE")


def convert_results(expression: SqlExpr, texts: Collection[str]) -> SqlExpr | None:
    """Convert `expression`, whose values as text are `texts`, to win, draw or loss. Return None for an unknown
    notation.
    """
    for notation in _RESULT_NOTATIONS:
        results = {
            label: name for name, labels in zip(("win", "draw", "loss"), notation, strict=True) for label in labels
        }
        if _get_labels(texts) <= results.keys():
            return _map_labels(expression, texts, results)
    return None


def convert_neutral_flags(expression: SqlExpr, texts: Collection[str]) -> SqlExpr | None:
    """Convert `expression`, whose values as text are `texts`, to a boolean that is false where it is unknown. Return
    None unless the values are booleans or venue types.
    """
    labels = {label.removesuffix(".0") for label in _get_labels(texts)}
    pair = find_boolean_labels(labels)
    true_label = pair[1] if pair else next((pair[0] for pair in _NEUTRAL_NOTATIONS if labels <= set(pair)), None)
    if true_label in ("true", "1"):
        return build.call("coalesce", build.try_cast(expression, "BOOLEAN"), build.literal(False))
    return build.is_true(build.equal(_normalize_text(expression), build.literal(true_label))) if true_label else None


def _get_labels(texts: Iterable[str]) -> set[str]:
    return {text.strip().lower() for text in texts if not is_blank(text)}


def _map_labels(expression: SqlExpr, texts: Iterable[str], values: Mapping[str, str]) -> SqlExpr:
    """Replace each label with its value in `values`. Any other text is kept, so that the model reports it."""
    text = _nullify_blanks(build.cast(expression, "VARCHAR"), texts)
    branches = ((build.literal(label), build.literal(value)) for label, value in values.items())
    return build.case(branches, text, _normalize_text(expression))


def _normalize_text(expression: SqlExpr) -> SqlExpr:
    return build.call("lower", build.call("trim", build.cast(expression, "VARCHAR")))


def _nullify_blanks(expression: SqlExpr, texts: Iterable[str]) -> SqlExpr:
    for marker in sorted(filter(is_blank, texts)):
        expression = build.call("nullif", expression, build.literal(marker))
    return expression
