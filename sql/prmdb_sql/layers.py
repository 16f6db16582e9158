"""Compilation of named intermediate expressions to a stack of SELECTs with as few columns as possible.

DuckDB's planning time grows with the columns of all layers together, and for a wide factor it exceeds the running time.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr

# The longest chain of definitions that is nested in one expression.
_MAX_INLINE_DEPTH = 6
# These bind names of their own, so no definition is moved into or out of them.
_SCOPE_TYPES = (exp.Subquery, exp.Select, exp.Lambda)


def _iter_references(expression: SqlExpr) -> Iterator[tuple[str, bool]]:
    """Yield the name of each column in `expression`, and whether it is inside a subquery or a lambda."""
    stack = [(expression, False)]
    while stack:
        node, is_nested = stack.pop()
        if type(node) is exp.Column:
            yield node.name, is_nested
        elif type(node) is not exp.Literal:
            is_nested = is_nested or isinstance(node, _SCOPE_TYPES)
            stack += [(child, is_nested) for child in node.iter_expressions()]


def build_layers(
    definitions: Mapping[str, SqlExpr],
    outputs: Mapping[str, SqlExpr],
    source: SqlExpr,
    source_names: Collection[str],
    prefix: str,
) -> exp.Select:
    """Build the SELECT of `outputs` from `source`, whose columns are `source_names`.

    Each of `definitions` reads only the source and earlier definitions. One that nothing reads is omitted, one that is
    read once is inlined, and the others are columns of CTEs, named with `prefix`, up to the last layer that reads them.
    """
    references: dict[str, list[tuple[str, bool]]] = {}
    output_references = [reference for output in outputs.values() for reference in _iter_references(output)]
    read_counts = Counter(name for name, _ in output_references)
    pinned_names = {name for name, is_nested in output_references if is_nested}
    for name in reversed(list(definitions)):
        if read_counts[name]:
            references[name] = list(_iter_references(definitions[name]))
            read_counts.update(input_name for input_name, _ in references[name])
            if nested_names := {input_name for input_name, is_nested in references[name] if is_nested}:
                pinned_names |= {name, *nested_names}

    # Each inlined definition has its expression, the columns that it reads, and its nesting depth.
    inlined: dict[str, tuple[SqlExpr, set[str], int]] = {}
    layer_numbers = dict.fromkeys(source_names, 0)
    last_reads: dict[str, int] = {}
    layers: dict[int, dict[str, SqlExpr]] = defaultdict(dict)

    def substitute_inlined(node: SqlExpr) -> SqlExpr | None:
        if type(node) is exp.Column:
            return build.parenthesize(inlined[node.name][0]) if node.name in inlined else node
        return node if type(node) is exp.Literal else None

    def expand_expression(expression: SqlExpr, reads: list[tuple[str, bool]]) -> tuple[SqlExpr, set[str], int]:
        parts = [inlined[name] for name, _ in reads if name in inlined]
        names = {name for name, _ in reads if name in layer_numbers}.union(*(names for _, names, _ in parts))
        depth = 1 + max((depth for _, _, depth in parts), default=0)
        return build.rewrite_tree(expression, substitute_inlined) if parts else expression, names, depth

    for name in reversed(references):
        expression, input_names, depth = expanded = expand_expression(definitions[name], references[name])
        if read_counts[name] == 1 and name not in pinned_names and depth < _MAX_INLINE_DEPTH:
            inlined[name] = expanded
            continue
        layer_numbers[name] = number = 1 + max(map(layer_numbers.__getitem__, input_names), default=0)
        layers[number][name] = expression
        last_reads |= {input_name: max(number, last_reads.get(input_name, 0)) for input_name in input_names}
    columns = {}
    for name, output in outputs.items():
        columns[name], input_names, _ = expand_expression(output, list(_iter_references(output)))
        last_reads |= dict.fromkeys(input_names, len(layers) + 1)

    ctes = {}
    for number in sorted(layers):
        carried_columns: dict[str, SqlExpr] = {
            name: build.column(name)
            for name, first_layer in layer_numbers.items()
            if first_layer < number < last_reads.get(name, 0)
        }
        ctes[f"{prefix}layer{number}"] = build.select(carried_columns | layers[number], source)
        source = build.table(f"{prefix}layer{number}")
    return build.with_ctes(ctes, build.select(columns, source))
