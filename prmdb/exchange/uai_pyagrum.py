"""The axis order of UAI files that pyAgrum wrote.

In the UAI format, the last variable of a scope varies fastest in its table. pyAgrum departs from that in both file
types, and its files are recognised by their comments, which the format does not have.
"""

import re
from collections.abc import Sequence

from prmdb.errors import ModelError

VariableScope = tuple[int, ...]

_BAYES_SCOPE_COMMENT = re.compile(r"^[0-9][0-9 ]*[0-9]   # ", re.MULTILINE)
_INDENTED_TABLE = re.compile(r"^[0-9]+\s*\n  [0-9]", re.MULTILINE)
_MARKOV_HEADER_COMMENT = re.compile(r"# nbr (Nodes|Factors)")
_MARKOV_TABLE_COMMENT = re.compile(r"^[0-9]+ +# \{([0-9, ]*)\}", re.MULTILINE)


def find_pyagrum_axis_orders(
    text: str, file_type: str, scopes: Sequence[VariableScope], file_name: str
) -> list[VariableScope] | None:
    """Return each table's variables, slowest-varying first, or None if pyAgrum did not write the file.

    Args:
        text: The contents of the file.
        file_type: BAYES or MARKOV.
        scopes: The variables of each factor, as the file's preamble lists them.
        file_name: The location to report in errors.

    Raises:
        ModelError: If the file has only some of pyAgrum's marks, so that its axis order is ambiguous.
    """
    return (_find_bayes_orders if file_type == "BAYES" else _find_markov_orders)(text, scopes, file_name)


def _find_bayes_orders(text: str, scopes: Sequence[VariableScope], file_name: str) -> list[VariableScope] | None:
    """pyAgrum follows every scope with the child's name, indents the tables, and varies the first parent fastest."""
    if len(_BAYES_SCOPE_COMMENT.findall(text)) < len(scopes):
        return None
    if _INDENTED_TABLE.search(text):
        return [(*scope[-2::-1], *scope[-1:]) for scope in scopes]
    if all(len(scope) <= 2 for scope in scopes):
        return None
    raise _build_ambiguity_error(file_name, "the scopes have pyAgrum's comments, but the tables lack its layout")


def _find_markov_orders(text: str, scopes: Sequence[VariableScope], file_name: str) -> list[VariableScope] | None:
    """pyAgrum lists a scope in arbitrary order, and gives the true order, fastest first, in the table's comment."""
    if not _MARKOV_HEADER_COMMENT.search(text):
        return None
    orders = [tuple(map(int, re.findall("[0-9]+", comment)))[::-1] for comment in _MARKOV_TABLE_COMMENT.findall(text)]
    if list(map(sorted, orders)) != list(map(sorted, scopes)):
        raise _build_ambiguity_error(
            file_name, "the header is pyAgrum's, but the tables' comments do not match the scopes"
        )
    return orders


def _build_ambiguity_error(file_name: str, cause: str) -> ModelError:
    problem = f"the axis order of the tables is ambiguous: {cause}, and pyAgrum's order is not the standard one"
    return ModelError(
        file_name, problem, "import the file as pyAgrum saved it; or, for the standard order, delete the comments"
    )
