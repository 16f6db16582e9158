"""Parses the reference declarations of a class, including the `fill` that applies where there is no key."""

from collections.abc import Mapping

from sqlglot import exp

from prmdb.errors import ErrorCollector, suggest_name
from prmdb.model.cases import parse_cases
from prmdb.model.spec import AmongFill, ChainFill, FillCase, GenericFill, ParsedExpression, ReferenceSpec
from prmdb.model.tokens import format_excerpt
from prmdb.model.yaml_nodes import YamlEntry, YamlFields

_REFERENCE_KEYS = ("to", "via", "inverse", "fill", "count", "bind", "private")
_REFERENCE_EXAMPLE = "{to: Team, via: team_id}"
_AMONG_EXAMPLE = "{among: Professor, weight: candidate.free_hours}"
_FILL_FIX = f"write none, generic, a chain such as course.professor, Class[key], or {_AMONG_EXAMPLE}"
_CASES_FIX = "write each case on a line of its own, as `- CONDITION: fill`"


def parse_reference(entry: YamlEntry, classes: Mapping[str, YamlEntry], errors: ErrorCollector) -> ReferenceSpec | None:
    """Parse a reference. Return None if `to` is missing and an unknown key, perhaps its misspelling, is in `errors`."""
    fields = entry.get_fields(_REFERENCE_KEYS, _REFERENCE_EXAMPLE, errors)
    if fields.has_unknown_key and "to" not in fields:
        return None
    if "to" not in fields:
        raise entry.make_key_error("a reference needs `to`", f"write it as in {_REFERENCE_EXAMPLE}")
    target_name = resolve_class_name(fields["to"], classes).name
    via = fields["via"].parse_column_names() if "via" in fields else ()
    fills = _parse_fills(fields["fill"], classes, errors) if "fill" in fields else ()
    if not via and "fill" not in fields:
        fills = (FillCase(None, GenericFill()),)
    inverse = fields["inverse"].parse_text() if "inverse" in fields else None
    is_private = "private" in fields and fields["private"].parse_bool()
    bind_entries = fields["bind"].get_named_members("input", errors) if "bind" in fields else {}
    bind = {name: bind_entry.parse_expression() for name, bind_entry in bind_entries.items()}
    return ReferenceSpec(
        entry.name, entry.key_location, target_name, via, inverse, fills, is_private, _parse_count(fields, fills), bind
    )


def resolve_class_name(entry: YamlEntry, classes: Mapping[str, YamlEntry], name: str | None = None) -> YamlEntry:
    """Return the entry in `classes` for `name`, which defaults to the text of `entry`. Errors are located at
    `entry`.
    """
    name = name or entry.parse_text("a class's name")
    if name.lower() not in classes:
        raise entry.make_error(
            f"there is no class {format_excerpt(name)}",
            suggest_name(name, [class_entry.name for class_entry in classes.values()]),
        )
    return classes[name.lower()]


def _parse_count(fields: YamlFields, fills: tuple[FillCase, ...]) -> ParsedExpression | None:
    if (count := fields.get("count")) is None:
        return None
    if "via" in fields:
        fix = "put the key on the fillers' reference back to the owner, and name that in `inverse`"
        raise count.make_key_error("a reference cannot have both `count` and `via`", fix)
    if any(case.condition or not isinstance(case.fill, GenericFill) for case in fills):
        raise fields["fill"].make_key_error("counted fillers are generic", "write `generic SUBCLASS`, or remove `fill`")
    expression = count.parse_expression()
    if (number := count.parse_number()) is not None and (number < 0 or number != int(number)):
        raise count.make_error(
            f"the count {number} is not a whole number from 0 up",
            "set `count` to a non-negative integer, or to the name of an attribute",
        )
    return expression


def _parse_fills(entry: YamlEntry, classes: Mapping[str, YamlEntry], errors: ErrorCollector) -> tuple[FillCase, ...]:
    if not entry.is_list:
        return (FillCase(None, _parse_fill(entry, classes, errors)),)
    return parse_cases(
        entry, _CASES_FIX, errors, lambda condition, body: FillCase(condition, _parse_fill(body, classes, errors))
    )


def _parse_fill(
    entry: YamlEntry, classes: Mapping[str, YamlEntry], errors: ErrorCollector
) -> GenericFill | ChainFill | AmongFill | None:
    if entry.is_mapping:
        fields = entry.get_fields(("among", "weight", "distinct"), _AMONG_EXAMPLE, errors)
        if "among" not in fields:
            raise entry.make_error("a choice needs `among`", f"write it as in {_AMONG_EXAMPLE}")
        weight = fields["weight"].parse_expression() if "weight" in fields else None
        return AmongFill(
            _parse_chain(fields["among"]), weight, "distinct" in fields and fields["distinct"].parse_bool()
        )
    word, *rest = entry.parse_text("a fill", _FILL_FIX).split(maxsplit=1)
    if word.lower() == "generic":
        return GenericFill(resolve_class_name(entry, classes, rest[0].strip()).name if rest else None)
    return None if word.lower() == "none" and not rest else ChainFill(_parse_chain(entry))


def _parse_chain(entry: YamlEntry) -> ParsedExpression:
    expression = entry.parse_expression()
    if not isinstance(expression.tree, exp.Placeholder):
        raise entry.make_error(f"{format_excerpt(expression.text)} is not a class or a chain of references", _FILL_FIX)
    return expression
