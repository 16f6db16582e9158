"""Parses a list of conditional cases, in which the first case with a true condition applies."""

from collections.abc import Callable
from typing import TypeVar

from prmdb.errors import ErrorCollector
from prmdb.model.spec import ParsedExpression
from prmdb.model.yaml_nodes import YamlEntry

T = TypeVar("T")


def parse_cases[T](
    entry: YamlEntry,
    syntax_fix: str,
    errors: ErrorCollector,
    parse_case: Callable[[ParsedExpression | None, YamlEntry], T],
) -> tuple[T, ...]:
    """Return the valid cases in `entry`, and record the errors of the others in `errors`.

    Args:
        entry: A list of `CONDITION: body` mappings.
        syntax_fix: The `fix` text for a malformed case.
        errors: The collector of errors.
        parse_case: Builds a case from its condition (None for `else`) and its body.
    """
    cases = []
    after_else = False
    for item in entry.get_items("cases", syntax_fix):
        with errors.collect_errors():
            members = item.get_members("a case", syntax_fix)
            if len(members) != 1 or (key := members[0].key) is None:
                raise item.make_error(f"a case has one condition, and this has {len(members)}", syntax_fix)
            if after_else:
                raise item.make_error("a case after `else` can never apply", "make `else` the last case")
            after_else = members[0].name.strip().lower() == "else"
            condition = None
            with errors.collect_errors():
                condition = None if after_else else key.parse_expression()
            cases.append(parse_case(condition, members[0]))
    return tuple(cases)
