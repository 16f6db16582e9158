"""Compilation of the expressions of a query to targets, and the names of their instances."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from prmdb.compiler.query import CompiledQuery
from prmdb.errors import QuestionError
from prmdb.ir.graph import QueryTarget
from prmdb.model.fast_expressions import is_plain_name
from prmdb.model.functions import AGGREGATES
from prmdb.options import check_integer
from prmdb_sql.option_names import format_option


def compile_filtered_targets(
    query: CompiledQuery, expressions: Sequence[str], where: str | None, top: int | None
) -> list[QueryTarget]:
    """Compile `expressions`, and raise unless `where` and `top` are valid and apply to at least one of them."""
    if top is not None:
        check_integer("top", top)
    targets = compile_targets(query, expressions, where)
    if (where or top) and not any(target.model_class for target in targets):
        problem = "this option selects rows of a class, but no expression refers to a whole class"
        raise QuestionError(
            format_option("where") if where else format_option("top"), problem, "ask for Class.attribute, with no key"
        )
    return [target._replace(top=top) if target.model_class else target for target in targets]


def compile_targets(query: CompiledQuery, expressions: Sequence[str], where: str | None = None) -> list[QueryTarget]:
    """Compile each distinct element of `expressions`, which must not be empty."""
    if not expressions:
        raise QuestionError(
            "query", "expected at least one expression, got none", "give an expression, as in Class[key].attribute"
        )
    return [
        (None if where else _find_table_target(query, text)) or query.compile_target(text, where)
        for text in dict.fromkeys(expressions)
    ]


def _find_table_target(query: CompiledQuery, text: str) -> QueryTarget | None:
    """Return the target if `text` is `Class.attribute` for a public attribute with a constant table.

    A query of a wide model has thousands of these, and they need neither parsing nor binding.
    """
    class_name, _, name = text.lower().partition(".")
    if (
        (model_class := query.skeleton.classes.get(class_name))
        and (template := query.compiled_model.attributes.get((model_class, name)))
        and template.constant_table
        and is_plain_name(class_name)
        and is_plain_name(name)
        and not model_class.spec.attributes[name].is_private
        and class_name not in query.compiled_model.resolver.named_instances
    ):
        return QueryTarget(text, query.get_template(template), None, model_class)
    return None


def format_variable_names(target: QueryTarget, keys: Any) -> Any:
    """Return the name of the instance of `target` for each of `keys`: `Student.smart` becomes `Student[jane].smart`."""
    if target.model_class is None:
        return np.array([target.text], object)
    class_text, _, member = target.text.partition(".")
    if len(keys) == 1 and member.isidentifier() and class_text == target.model_class.name:
        return np.array([f"{class_text}[{key}].{member}" for key in keys], object)
    split_offsets = [0, *_find_class_name_ends(target.text, target.model_class.name), len(target.text)]
    keys = np.asarray(keys, object)
    names: Any = np.full(len(keys), target.text[: split_offsets[1]], object)
    for start, end in pairwise(split_offsets[1:]):
        names = names + "[" + keys + f"]{target.text[start:end]}"
    return names


def _find_class_name_ends(text: str, class_name: str) -> Iterator[int]:
    """Yield the end offset of each use of `class_name` in `text` that denotes a single row.

    String literals are skipped, and so are aggregates, in which the class name denotes all its rows.
    """
    aggregate_pattern, name_pattern = "|".join([*AGGREGATES, "filter"]), re.escape(class_name)
    pattern = (
        rf"""'(?:[^']|'')*'|(?<![\w.])(?P<name>"{name_pattern}"|{name_pattern})(?=\s*\.)"""
        rf"|(?P<call>\b(?:{aggregate_pattern})\s*)?\(|\)"
    )
    aggregate_stack: list[bool] = []
    for match in re.finditer(pattern, text, re.IGNORECASE):
        if match["name"] and not any(aggregate_stack):
            yield match.end()
        elif match[0].endswith("("):
            aggregate_stack.append(bool(match["call"]))
        elif match[0] == ")":
            del aggregate_stack[-1:]
