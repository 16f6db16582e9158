"""Computing the column lineage of a SELECT.

The analysis over-approximates. A construct whose output columns are unknown makes them depend on all of its inputs.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from sqlglot import exp

from prmdb.learning.backtest.lineage import (
    SORT_PREDICATE,
    ColumnLineage,
    ColumnOrigin,
    RelationLineage,
    TableScan,
    merge_columns,
)
from prmdb.learning.backtest.lineage_scope import (
    LineageScope,
    propagate_equalities,
    propagate_join_keys,
    propagate_join_predicates,
    tag_origins,
    unite_columns,
    walk_own_nodes,
)
from prmdb.learning.backtest.sorted_pairs import tag_sorted_pair
from prmdb.model.functions import AGGREGATES, FORBIDDEN_FUNCTIONS
from prmdb.skeleton.queries import get_function_name, get_qualified_name
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


class LineageCatalog(NamedTuple):
    """Resolves names. `trace_macro` gives the origins that a user's macro reads, or None if there is no such macro."""

    trace_table: Callable[[str], RelationLineage]
    trace_macro: Callable[[str], frozenset[ColumnOrigin] | None]


def _add_filter(
    column: ColumnLineage, inputs: Iterable[tuple[TableScan, ColumnOrigin]], predicate: str
) -> ColumnLineage:
    scans = {scan for scan, _ in column.direct}
    origins = tag_origins((origin for scan, origin in inputs if scan in scans), predicate)
    return replace(column, filters=column.filters | origins)


def _add_distinct_on_origins(
    relation: RelationLineage, distinct: SqlExpr, origins: frozenset[ColumnOrigin]
) -> RelationLineage:
    """The sort keys select the row that supplies each column, except the keys of DISTINCT ON themselves."""
    keys = {key.name.lower() for key in distinct.args["on"].expressions if isinstance(key, exp.Column)}
    columns = tuple(
        (name, column if name in keys else column.add_origins(origins)) for name, column in relation.columns
    )
    return replace(relation, columns=columns)


def _is_aggregate(node: SqlExpr) -> bool:
    if not isinstance(node, exp.Func):
        return False
    name = get_function_name(node)
    return (
        isinstance(node, exp.AggFunc)
        or name in AGGREGATES
        or FORBIDDEN_FUNCTIONS.get(name) == FORBIDDEN_FUNCTIONS["product"]
    )


class QueryTracer:
    """Computes the lineage of queries whose table and macro names `catalog` resolves."""

    def __init__(self, catalog: LineageCatalog) -> None:
        self._catalog = catalog

    def trace_query(self, query: SqlExpr, outer: LineageScope | None = None) -> RelationLineage:
        scope = LineageScope(outer.ctes if outer else {}, outer, [], {})
        for cte in query.args["with_"].expressions if query.args.get("with_") else ():
            scope = scope._replace(ctes={**scope.ctes, cte.alias.lower(): self._defer_cte(cte, scope)})
        if isinstance(query, exp.Select):
            relation = self._trace_select(query, scope)
        elif isinstance(query, exp.SetOperation):
            relation = self._trace_set_operation(query, scope)
        elif isinstance(query, exp.Subquery | exp.Table):
            relation = self._trace_from_item(query, scope)[1]
        else:
            relation = self._trace_unknown(query, scope)
        if modifiers := [modifier for key in ("order", "limit", "offset") if (modifier := query.args.get(key))]:
            scope.aliases.update(relation.columns)
            keys = (origin for modifier in modifiers for origin in self._trace_sort_keys(modifier, scope, relation))
            is_truncated = query.args.get("limit") or query.args.get("offset")
            origins = tag_origins(keys, "LIMIT" if is_truncated else SORT_PREDICATE)
            if (distinct := query.args.get("distinct")) and isinstance(query, exp.Select) and distinct.args.get("on"):
                relation = _add_distinct_on_origins(relation, distinct, tag_origins(origins, "DISTINCT ON"))
            relation = replace(relation, row_origins=relation.row_origins | origins, aligned_scan=None)
        return relation

    def _trace_sort_keys(
        self, clause: SqlExpr, scope: LineageScope, relation: RelationLineage
    ) -> Iterator[ColumnOrigin]:
        """Yield the origins of ORDER BY or GROUP BY keys, which may name the columns of `relation` by position."""
        for key in (node.this if isinstance(node, exp.Ordered) else node for node in clause.expressions):
            if key.is_int and 0 < int(key.name) <= len(relation.columns):
                yield from relation.columns[int(key.name) - 1][1].origins
            elif isinstance(key, exp.Var):
                yield from relation.collect_origins()
            else:
                yield from self._trace_expression(key, scope).origins

    def _defer_cte(self, cte: SqlExpr, scope: LineageScope) -> Callable[[], RelationLineage]:
        """Each reference to a CTE is traced anew, so that the sides of a self-join have distinct scans."""

        def trace_cte() -> RelationLineage:
            name = cte.alias.lower()
            is_recursive = cte.parent and cte.parent.args.get("recursive")
            if is_recursive and any(table.name.lower() == name for table in cte.this.find_all(exp.Table)):
                return self._trace_unknown(cte.this, scope._replace(ctes={**scope.ctes, name: RelationLineage}))
            return self.trace_query(cte.this, scope).rename_columns(cte.alias_column_names)

        return trace_cte

    def _trace_unknown(self, node: SqlExpr, scope: LineageScope) -> RelationLineage:
        tables = [self._trace_table(table, scope) for table in node.find_all(exp.Table) if table.name]
        return merge_columns([*tables, RelationLineage(unlisted_origins=self._trace_macros(node))])

    def _trace_macros(self, node: SqlExpr) -> frozenset[ColumnOrigin]:
        macros = (self._catalog.trace_macro(call.name.lower()) for call in node.find_all(exp.Anonymous))
        return frozenset().union(*filter(None, macros))

    def _trace_set_operation(self, query: SqlExpr, scope: LineageScope) -> RelationLineage:
        branches = [self.trace_query(branch, scope) for branch in (query.this, query.expression)]
        if any(branch.has_unlisted_columns() for branch in branches):
            return merge_columns(branches)
        # The filters decide which branch gives a row its values.
        left, right = (branch.add_origins(branch.row_origins) for branch in branches)
        if not query.args.get("by_name"):
            right = right.rename_columns(name for name, _ in left.columns)
        pairs = (*left.columns, *right.columns)
        columns = {name: unite_columns([column for label, column in pairs if label == name]) for name, _ in pairs}
        for name, column in pairs:
            columns[name] = replace(columns[name], filters=columns[name].filters & column.filters)
        relation = RelationLineage(tuple(columns.items()), left.row_origins | right.row_origins)
        if isinstance(query, exp.Union) and not query.args.get("distinct"):
            return relation
        return replace(relation, row_origins=relation.row_origins | tag_origins(relation.collect_origins(), query.key))

    def _trace_table(self, table: exp.Table, scope: LineageScope) -> RelationLineage:
        if not table.db and table.name.lower() in scope.ctes:
            return scope.ctes[table.name.lower()]()
        if isinstance(table.this, exp.Identifier):
            return self._catalog.trace_table(get_qualified_name(table))
        return RelationLineage()

    def _trace_from_item(self, item: SqlExpr, scope: LineageScope) -> tuple[str, RelationLineage]:
        alias, names = item.alias_or_name.lower(), item.alias_column_names
        if item.args.get("pivots") or item.args.get("joins"):
            return alias, self._trace_unknown(item, scope)
        if isinstance(item, exp.Table) and isinstance(item.this, exp.Identifier):
            return alias, self._trace_table(item, scope).rename_columns(names)
        if isinstance(item, exp.Subquery | exp.Lateral) and not isinstance(item.this, exp.Func | exp.Values):
            return alias, self.trace_query(item.this, scope).rename_columns(names)
        # VALUES or a table function, which may read the columns of earlier items.
        origins = self._trace_expression(item, scope).origins
        is_reader = isinstance(item, exp.Table) and get_function_name(item.this) not in ("range", "generate_series")
        columns = tuple((name.lower(), ColumnLineage(origins)) for name in names)
        tables = frozenset([build.render(item.this).lower()] if is_reader else [])
        return alias, RelationLineage(columns, origins, None, tables, frozenset() if columns else origins)

    def _trace_select(self, select: exp.Select, scope: LineageScope) -> RelationLineage:
        row_origins, merged_names = self._trace_from_clause(select, scope)
        clauses = [clause for key in ("where", "having", "qualify") if (clause := select.args.get(key))]
        is_grouped = select.args.get("group") or any(
            _is_aggregate(node) and node.find_ancestor(exp.Window, exp.Select) is select
            for projection in select.expressions
            for node in walk_own_nodes(projection)
        )
        is_aligned = len(scope.relations) == 1 and not (clauses or is_grouped or select.args.get("distinct"))
        aligned_scan = scope.relations[0][1].aligned_scan if is_aligned else None
        # Clauses may use the aliases of projections, and aggregates depend on the clauses: hence two passes.
        for _ in range(2):
            relation = self._trace_projections(select, scope, row_origins, merged_names, aligned_scan)
            for clause in clauses:
                row_origins |= self._trace_predicate(clause.this, scope, row_origins)
                propagate_join_predicates(scope, clause.this)
            if group := select.args.get("group"):
                keys = self._trace_sort_keys(group, scope, relation)
                row_origins |= tag_origins(
                    self._trace_implicit_keys(select, scope) if group.args.get("all") else keys, "GROUP BY"
                )
        if distinct := select.args.get("distinct"):
            origins = self._trace_expression(distinct, scope).origins or relation.collect_origins()
            row_origins |= tag_origins(origins, "DISTINCT")
        for conjunct in build.iter_conjuncts(select.args["where"].this) if select.args.get("where") else ():
            direct = self._trace_expression(conjunct, scope).direct
            columns = tuple(
                (name, _add_filter(column, direct, build.render(conjunct))) for name, column in relation.columns
            )
            relation = replace(relation, columns=columns)
        return replace(relation, row_origins=row_origins)

    def _trace_implicit_keys(self, select: exp.Select, scope: LineageScope) -> Iterator[ColumnOrigin]:
        for projection in select.expressions:
            if not any(map(_is_aggregate, walk_own_nodes(projection))):
                yield from self._trace_expression(projection, scope).origins

    def _trace_predicate(
        self, condition: SqlExpr, scope: LineageScope, row_origins: frozenset[ColumnOrigin] = frozenset()
    ) -> frozenset[ColumnOrigin]:
        """Return the origins that `condition` adds to `row_origins`, which an aggregate in it would repeat."""
        known = {origin for origin in row_origins if origin.predicate != SORT_PREDICATE}
        conjuncts = build.iter_conjuncts(condition)
        tagged = (
            tag_origins(self._trace_expression(conjunct, scope).origins - known, build.render(conjunct))
            for conjunct in conjuncts
        )
        return frozenset().union(*tagged)

    def _trace_from_clause(
        self, select: exp.Select, scope: LineageScope
    ) -> tuple[frozenset[ColumnOrigin], set[tuple[int, str]]]:
        """Add the FROM items to `scope`. Return the row origins, and the columns that USING removes from `*`."""
        row_origins, merged_names = frozenset[ColumnOrigin](), set[tuple[int, str]]()
        for join in _flatten_joins(select):
            alias, relation = self._trace_from_item(join.this, scope)
            index, side = len(scope.relations), join.text("side").upper()
            names = [name.name.lower() for name in join.args.get("using") or ()]
            if join.text("method").upper() == "NATURAL":
                earlier = {name for _, other in scope.relations for name, _ in other.columns}
                names = [name for name, _ in relation.columns if name in earlier]
            scope.relations.append((alias, relation))
            origins = relation.row_origins.union(
                *(tag_origins(scope.resolve_column([name]).origins, "USING") for name in names)
            )
            if condition := join.args.get("on"):
                origins |= self._trace_predicate(condition, scope)
            if not side and join.text("kind").upper() not in ("SEMI", "ANTI"):
                for name in names:
                    keys = (other.find_column(name) for _, other in scope.relations)
                    propagate_join_keys(scope, list(filter(None, keys)))
                if condition:
                    propagate_join_predicates(scope, condition)
            if side in ("", "LEFT") and join.text("method").upper() != "ASOF":
                propagate_equalities(scope, names, condition)
            if index:
                # The condition decides which row supplies the values, or whether they are NULL.
                first_affected = 0 if side in ("RIGHT", "FULL") else index
                scope.relations[first_affected:] = [
                    (name, other.add_origins(origins | row_origins if first_affected < index else origins))
                    for name, other in scope.relations[first_affected:]
                ]
            if join.text("kind").upper() in ("SEMI", "ANTI"):
                scope.relations.pop()
            else:
                merged_names |= {(index, name) for name in names}
            row_origins |= origins
        return row_origins, merged_names

    def _trace_projections(
        self,
        select: exp.Select,
        scope: LineageScope,
        row_origins: frozenset[ColumnOrigin],
        merged_names: set[tuple[int, str]],
        aligned_scan: TableScan | None,
    ) -> RelationLineage:
        columns, tables, unlisted = list[tuple[str, ColumnLineage]](), set[str](), set[ColumnOrigin]()
        scope.aliases.clear()
        for projection in select.expressions:
            star = projection.this if isinstance(projection, exp.Column) else projection
            indices = [
                index
                for index, (alias, _) in enumerate(scope.relations)
                if star is projection or alias == projection.text("table").lower()
            ]
            if not isinstance(star, exp.Star) or not indices:
                column = self._trace_expression(projection.unalias(), scope, row_origins, aligned_scan)
                if any(map(_expands_to_columns, walk_own_nodes(projection))):
                    unlisted |= column.origins
                columns.append((projection.alias_or_name.lower(), column))
                scope.aliases[projection.alias.lower()] = column
                continue
            excluded = {name.name.lower() for name in star.args.get("except_") or ()}
            renamed = {alias.this.name.lower(): alias.alias.lower() for alias in star.args.get("rename") or ()}
            replaced = {
                alias.alias.lower(): self._trace_expression(alias.this, scope, row_origins, aligned_scan)
                for alias in star.args.get("replace") or ()
            }
            for index in indices:
                relation = scope.relations[index][1]
                tables |= relation.unlisted_tables
                unlisted |= relation.unlisted_origins
                columns += [
                    (renamed.get(name, name), replaced.get(name, column))
                    for name, column in relation.columns
                    if name not in excluded and not (star is projection and (index, name) in merged_names)
                ]
            columns += [(name, column) for name, column in replaced.items() if name not in dict(columns)]
        return RelationLineage(tuple(columns), row_origins, aligned_scan, frozenset(tables), frozenset(unlisted))

    def _trace_expression(
        self,
        node: SqlExpr,
        scope: LineageScope,
        row_origins: frozenset[ColumnOrigin] = frozenset(),
        aligned_scan: TableScan | None = None,
    ) -> ColumnLineage:
        if isinstance(node, exp.Query):
            relation = self.trace_query(node, scope)
            is_existence_test = isinstance(node.parent, exp.Exists)
            return ColumnLineage(
                relation.row_origins | (frozenset() if is_existence_test else relation.collect_origins())
            )
        if _expands_to_columns(node):
            return ColumnLineage(frozenset().union(*(relation.collect_origins() for _, relation in scope.relations)))
        if isinstance(node, exp.Column):
            return scope.resolve_column([part.name.lower() for part in node.parts])
        children = list(node.iter_expressions())
        if isinstance(node, exp.Window) and node.arg_key != "windows" and node.alias and node.parent_select:
            children += node.parent_select.args.get("windows") or []
        if isinstance(node, exp.Dot) and isinstance(node.this, exp.Identifier):
            children[0] = exp.Column(this=node.this.copy())
        traced = [self._trace_expression(child, scope, row_origins, aligned_scan) for child in children]
        column = tag_sorted_pair(node, unite_columns(traced))
        if isinstance(node, exp.Window):
            is_row_number = aligned_scan and not column.origins and not node.alias
            return ColumnLineage(
                column.origins | row_origins, expressions={aligned_scan: node} if is_row_number and aligned_scan else {}
            )
        macro_origins = self._catalog.trace_macro(node.name.lower()) if isinstance(node, exp.Anonymous) else None
        if macro_origins is not None or _is_aggregate(node):
            return ColumnLineage(
                column.origins.union(row_origins, macro_origins or ()), column.direct, filters=column.filters
            )
        inputs = {
            id(child): lineage
            for child, lineage in zip(children, traced, strict=True)
            if lineage.origins or lineage.expressions
        }
        is_multi_valued = (
            isinstance(node, exp.Func)
            and FORBIDDEN_FUNCTIONS.get(get_function_name(node)) == FORBIDDEN_FUNCTIONS["unnest"]
        )
        scans = (
            []
            if is_multi_valued
            else [
                scan
                for scan in column.expressions
                if all(scan in input_lineage.expressions for input_lineage in inputs.values())
            ]
        )
        return replace(column, expressions={scan: _substitute_inputs(node, inputs, scan) for scan in scans})


def _flatten_joins(select: exp.Select) -> list[SqlExpr]:
    """Return the FROM item and the joins, without the parentheses that DuckDB prints around left-nested joins."""
    if not select.args.get("from_"):
        return []
    item, joins = select.args["from_"].this, list(select.args.get("joins") or ())
    while True:
        joins[:0] = item.args.get("joins") or ()
        is_parenthesized = isinstance(item, exp.Subquery) and isinstance(item.this, exp.Table | exp.Subquery)
        if not is_parenthesized or item.alias or item.args.get("pivots"):
            break
        item = item.this
    first = item.copy()
    first.set("joins", None)
    return [exp.From(this=first), *joins]


def _substitute_inputs(node: SqlExpr, inputs: Mapping[int, ColumnLineage], scan: TableScan) -> SqlExpr:
    return build.rewrite_tree(
        node, lambda child: build.parenthesize(inputs[id(child)].expressions[scan]) if id(child) in inputs else None
    )


def _expands_to_columns(node: SqlExpr) -> bool:
    """Return whether `node` reads columns that it does not name."""
    if isinstance(node, exp.Star):
        return not (isinstance(node.parent, exp.Func) and get_function_name(node.parent) == "count")
    return isinstance(node, exp.Columns | exp.PositionalColumn) or (isinstance(node, exp.Column) and node.is_star)
