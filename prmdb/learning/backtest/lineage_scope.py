"""Name resolution in one SELECT, and the propagation of column lineage across its joins."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

from sqlglot import exp

from prmdb.learning.backtest.lineage import (
    ColumnLineage,
    ColumnOrigin,
    RelationLineage,
    TableScan,
)
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


class LineageScope(NamedTuple):
    """The names visible in one SELECT. `aliases` holds its earlier projections."""

    ctes: Mapping[str, Callable[[], RelationLineage]]
    parent: LineageScope | None
    relations: list[tuple[str, RelationLineage]]
    aliases: dict[str, ColumnLineage]

    def resolve_column(self, parts: list[str]) -> ColumnLineage:
        """A name that DuckDB generated, such as `x_1` for a duplicate, may be any visible column."""
        return self.find_column(parts) or ColumnLineage(self._collect_origins())

    def _collect_origins(self) -> frozenset[ColumnOrigin]:
        outer = self.parent._collect_origins() if self.parent else frozenset()
        return outer.union(*(relation.collect_origins() for _, relation in self.relations))

    def find_column(self, parts: list[str]) -> ColumnLineage | None:
        for index, part in enumerate(parts[:-1]):
            for alias, relation in self.relations:
                if alias == part and (column := relation.find_column(parts[index + 1])):
                    return _access_field(column) if parts[index + 2 :] else column
        listed = [column for _, relation in self.relations for name, column in relation.columns if name == parts[0]]
        unlisted = [column for _, relation in self.relations if (column := relation.find_column(parts[0]))]
        aliased = [self.aliases[parts[0]]] if parts[0] in self.aliases else []
        if candidates := listed or [*aliased, *unlisted]:
            return _access_field(unite_columns(candidates)) if parts[1:] else unite_columns(candidates)
        if rows := [relation.collect_origins() for alias, relation in self.relations if alias == parts[0]]:
            return ColumnLineage(frozenset().union(*rows))
        return self.parent.find_column(parts) if self.parent else None


def _access_field(column: ColumnLineage) -> ColumnLineage:
    return replace(column, expressions={})


def unite_columns(columns: list[ColumnLineage]) -> ColumnLineage:
    return ColumnLineage(
        frozenset().union(*(column.origins for column in columns)),
        frozenset().union(*(column.direct for column in columns)),
        {scan: expression for column in columns for scan, expression in column.expressions.items()},
        frozenset().union(*(column.filters for column in columns)),
    )


def tag_origins(origins: Iterable[ColumnOrigin], predicate: str) -> frozenset[ColumnOrigin]:
    return frozenset(origin._replace(predicate=predicate) for origin in origins)


def propagate_join_predicates(scope: LineageScope, condition: SqlExpr) -> None:
    """Treat each conjunct of `condition` as a join condition between the sources of the columns that it reads."""
    for conjunct in build.iter_conjuncts(condition):
        nodes = (node for node in walk_own_nodes(conjunct) if isinstance(node, exp.Column))
        paths = dict.fromkeys(tuple(part.name.lower() for part in node.parts) for node in nodes)
        propagate_join_keys(scope, [scope.resolve_column(list(path)) for path in paths])


def propagate_join_keys(scope: LineageScope, keys: list[ColumnLineage]) -> None:
    """Make every column that shares a scan with one of `keys` depend on the keys from other scans.

    An inner join selects the rows of both sides. Columns with no scan, such as those of VALUES, count as one source.
    """
    for key, other in permutations(keys, 2):
        if not (scans := _get_scans(key)) <= _get_scans(other):
            origins = tag_origins(other.origins, "JOIN")
            for index, (alias, relation) in enumerate(scope.relations):
                columns = tuple(
                    (name, column.add_origins(origins) if scans & _get_scans(column) else column)
                    for name, column in relation.columns
                )
                scope.relations[index] = alias, replace(relation, columns=columns)


def _get_scans(column: ColumnLineage) -> set[TableScan | None]:
    return {scan for scan, _ in column.direct} or {None}


def walk_own_nodes(tree: SqlExpr) -> Iterator[SqlExpr]:
    return tree.walk(prune=lambda node: node is not tree and isinstance(node, exp.Query))


def propagate_equalities(scope: LineageScope, using_names: list[str], condition: SqlExpr | None) -> None:
    """Let each earlier column that is equated with a column of the last relation identify that relation's scans."""
    *earlier, (alias, joined) = scope.relations
    pairs = [([name], [name]) for name in using_names]
    for conjunct in build.iter_conjuncts(condition) if condition else ():
        if isinstance(conjunct, exp.EQ) and all(isinstance(side, exp.Column) for side in conjunct.iter_expressions()):
            left, right = ([part.name.lower() for part in side.parts] for side in (conjunct.this, conjunct.expression))
            pairs += [(left, right), (right, left)]
    for earlier_parts, joined_parts in pairs:
        if joined_parts[:-1] not in ([], [alias]) or not (equal := dict(joined.columns).get(joined_parts[-1])):
            continue
        for index, (name, relation) in enumerate(scope.relations[: len(earlier)]):
            if earlier_parts[:-1] in ([], [name]):
                columns = tuple(
                    (label, replace(column, expressions={**column.expressions, **equal.expressions}))
                    if label == earlier_parts[-1]
                    else (label, column)
                    for label, column in relation.columns
                )
                scope.relations[index] = name, replace(relation, columns=columns)
