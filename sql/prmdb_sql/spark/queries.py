"""Translating a DuckDB SELECT to Spark SQL. Names are resolved here, so that Spark cannot resolve them differently."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr, call
from prmdb_sql.spark.cluster import SparkCluster
from prmdb_sql.spark.functions import store_list
from prmdb_sql.spark.lookups import decorrelate_lookups
from prmdb_sql.spark.pruning import prune_columns
from prmdb_sql.spark.scalars import ConstantEvaluator, ScalarTranslator, get_arguments, get_function_name
from prmdb_sql.spark.values import (
    NULL_TYPE,
    SparkValue,
    UnsupportedOnSparkError,
    build_string_literal,
    convert_value,
    find_common_type,
    get_expressions,
)

_SUPPORTED_CLAUSES = (
    "expressions",
    "from_",
    "joins",
    "where",
    "group",
    "having",
    "order",
    "distinct",
    "limit",
    "with_",
)
# In a fetched result, these columns hold error messages.
_MESSAGE_COLUMNS = ("place", "problem")
# Some functions repeat their arguments, so that nesting them multiplies the text.
_MAX_NODES = 2_000_000
# Spark analyses a whole statement once for each CTE. Above this total node count, each CTE becomes a view.
_MAX_ANALYSED_NODES = 50_000


class SparkRelation(NamedTuple):
    """A table or query in Spark SQL, with the DuckDB type of each column.

    `canonical_names` maps a column that duplicates an earlier one to that column, which is read instead.
    """

    expression: SqlExpr
    columns: Mapping[str, str]
    canonical_names: Mapping[str, str] = {}

    def get_column(self, name: str, alias: str) -> SparkValue:
        return SparkValue(build.column(self.canonical_names.get(name, name), alias), self.columns[name])


class _QueryScope(NamedTuple):
    """The names in scope, in lower case: each FROM item with its Spark alias, and the CTEs of the enclosing WITH
    clauses.
    """

    from_items: dict[str, tuple[str, SparkRelation]]
    ctes: Mapping[str, SparkRelation]
    outer: _QueryScope | None

    def iter_columns(self, table: str) -> Iterator[tuple[str, SparkValue]]:
        """Yield the name and value of each column of the FROM item `table`, or of all FROM items if `table` is
        empty.
        """
        for name, (alias, relation) in self.from_items.items():
            if table.lower() in ("", name):
                yield from ((column_name, relation.get_column(column_name, alias)) for column_name in relation.columns)

    def resolve_column(self, node: exp.Column) -> SparkValue:
        for name, (alias, relation) in self.from_items.items():
            if node.table.lower() in ("", name) and not node.args.get("db"):
                matching_names = (
                    column_name for column_name in relation.columns if column_name.lower() == node.name.lower()
                )
                if column := node.name if node.name in relation.columns else next(matching_names, None):
                    return relation.get_column(column, alias)
        if self.outer is None:
            raise UnsupportedOnSparkError(f"the name {build.render(node)}, which is no column of a table,")
        return self.outer.resolve_column(node)


def _check_supported_args(node: SqlExpr, *supported_keys: str) -> None:
    """Raise `UnsupportedOnSparkError` if `node` has an argument that is not in `supported_keys`."""
    for key, value in node.args.items():
        if value and key not in supported_keys:
            raise UnsupportedOnSparkError(f"{key.strip('_').upper()} in a query")


def _validate_name(name: str) -> str:
    if "${" in name:
        raise UnsupportedOnSparkError(f"the name {name}", "rename it, as Spark takes ${…} for a variable")
    return name


class StatementTranslator:
    """Translates one statement.

    `resolve_relation` returns the Spark relation for a FROM item that is a table, or a query to upload as a table, and
    otherwise None. If `is_fetched`, the result goes to this process, and its message columns may be formatted by Spark.
    """

    def __init__(
        self,
        cluster: SparkCluster,
        constants: ConstantEvaluator,
        resolve_relation: Callable[[SqlExpr], SparkRelation | None],
        is_fetched: bool,
    ) -> None:
        self._cluster, self._constants, self._resolve_relation, self._is_fetched = (
            cluster,
            constants,
            resolve_relation,
            is_fetched,
        )
        self._ctes: dict[str, SqlExpr] = {}
        # The SELECTs that only add columns to their source's rows, by `id`.
        self._prunable_selects: dict[int, SqlExpr] = {}
        self._aliases = (f"prmdb_t{index}" for index in count())

    def translate_statement(self, query: SqlExpr) -> SparkRelation:
        """Translate `query`, prune its unused columns, and hoist its CTEs into one WITH clause or into
        temporary views.
        """
        relation = self._translate_query(query, _QueryScope({}, {}, None), is_outermost=True)
        prune_columns(expression := relation.expression, self._ctes, self._prunable_selects)
        node_counts: dict[int, int] = {}
        if (
            node_count := sum(_count_nodes(part, node_counts) for part in (expression, *self._ctes.values()))
        ) > _MAX_NODES:
            raise UnsupportedOnSparkError(
                "so deep a nesting of divisions and functions", "write it in parts, as `value` attributes"
            )
        if node_count * len(self._ctes) > _MAX_ANALYSED_NODES:
            self._cluster.define_views(self._ctes)
        elif self._ctes:
            expression = expression if isinstance(expression, exp.Select) else build.select({}, expression, star=True)
            expression = build.with_ctes(self._ctes, expression)
        return relation._replace(expression=expression)

    def _translate_query(self, node: SqlExpr, outer_scope: _QueryScope, is_outermost: bool = False) -> SparkRelation:
        if isinstance(node, exp.Subquery):
            _check_supported_args(node, "this", "alias")
            return self._translate_query(node.this, outer_scope)
        if clause := node.args.get("with_"):
            _check_supported_args(clause, "expressions")
            for cte in clause.expressions:
                _check_supported_args(cte.args["alias"], "this")
                relation = self._translate_query(cte.this, _QueryScope({}, outer_scope.ctes, None))
                self._ctes[name := self._cluster.generate_name()] = relation.expression
                new_ctes = {cte.alias.lower(): relation._replace(expression=build.table(name))}
                outer_scope = outer_scope._replace(ctes={**outer_scope.ctes, **new_ctes})
        if isinstance(node, exp.Union):
            return self._translate_union(node, outer_scope)
        if not isinstance(node, exp.Select):
            raise UnsupportedOnSparkError(f"{node.key.upper()} in a query")
        return self._translate_select(node, _QueryScope({}, outer_scope.ctes, outer_scope), is_outermost)

    def _translate_union(self, node: exp.Union, outer_scope: _QueryScope) -> SparkRelation:
        _check_supported_args(node, "this", "expression", "distinct", "with_")
        sides = [self._translate_query(branch, outer_scope) for branch in (node.this, node.expression)]
        cells = [
            [SparkValue(build.column(name, "t"), sql_type) for name, sql_type in side.columns.items()] for side in sides
        ]
        types = dict(zip(sides[0].columns, map(find_common_type, zip(*cells, strict=True)), strict=True))
        for index, side in enumerate(sides):
            if list(side.columns.values()) != list(types.values()):
                cast_columns = dict(
                    zip(
                        types,
                        get_expressions(map(convert_value, cells[index], types.values(), strict=False)),
                        strict=True,
                    )
                )
                sides[index] = SparkRelation(build.select(cast_columns, side.expression), types)
        left, right = (exp.Subquery(this=side.expression) for side in sides)
        return SparkRelation(exp.Union(this=left, expression=right, distinct=bool(node.args.get("distinct"))), types)

    def _translate_from_item(self, node: SqlExpr, scope: _QueryScope) -> tuple[SqlExpr, str]:
        """Translate a FROM item and add it to `scope`. Return its Spark expression and alias."""
        if alias := node.args.get("alias"):
            _check_supported_args(alias, "this")
        unaliased = type(node)(**{**node.args, "alias": None})
        if isinstance(node, exp.Table):
            _check_supported_args(node, "this", "db", "catalog", "alias")
        cte_references = [
            table for table in unaliased.find_all(exp.Table) if not table.db and table.name.lower() in scope.ctes
        ]
        relation = None if cte_references else self._resolve_relation(unaliased)
        if relation is None and isinstance(node, exp.Table) and cte_references:
            relation = scope.ctes[node.name.lower()]
        relation = relation or self._translate_query(node, _QueryScope({}, scope.ctes, None))
        spark_alias = next(self._aliases)
        scope.from_items[node.alias_or_name.lower() or spark_alias] = spark_alias, relation
        return relation.expression, spark_alias

    def _translate_select(self, node: exp.Select, scope: _QueryScope, is_outermost: bool) -> SparkRelation:
        _check_supported_args(node, *_SUPPORTED_CLAUSES)
        node = decorrelate_lookups(
            node, lambda table: () if table.name.lower() in scope.ctes else self._get_column_names(table)
        )
        translate_in_scope = partial(self._translate_in_scope, scope)
        translator, message_translator = (
            ScalarTranslator(self._constants, translate_in_scope),
            ScalarTranslator(self._constants, translate_in_scope, self._is_fetched),
        )
        source, alias = (
            self._translate_from_item(node.args["from_"].this, scope) if node.args.get("from_") else (None, "")
        )
        joins = [self._translate_join(join, scope, translator) for join in node.args.get("joins") or ()]

        columns: dict[str, SparkValue] = {}
        unnested_lists: dict[str, SparkValue] = {}
        for projection in node.expressions:
            inner = projection.unalias()
            if projection.is_star:
                _check_supported_args(projection.this if isinstance(projection, exp.Column) else projection)
                named_values = list(scope.iter_columns(projection.table if isinstance(projection, exp.Column) else ""))
            elif get_function_name(inner) == "unnest" and len(get_arguments(inner)) == 1 and source is not None:
                unnested_lists[item_name := f"item{len(unnested_lists)}"] = list_value = (
                    translator.translate_expression(get_arguments(inner)[0])
                )
                named_values = [
                    (
                        projection.alias or item_name,
                        SparkValue(build.column(item_name, "prmdb_items"), list_value.sql_type[:-2]),
                    )
                ]
            else:
                projection_translator = message_translator if projection.alias in _MESSAGE_COLUMNS else translator
                value = store_list(projection_translator.translate_expression(inner))
                value = convert_value(value, "INTEGER") if value.sql_type == NULL_TYPE and is_outermost else value
                named_values = [
                    (
                        projection.alias
                        or (projection.name if isinstance(projection, exp.Column) else next(self._aliases)),
                        value,
                    )
                ]
            if duplicate_names := {name.lower() for name, _ in named_values} & set(map(str.lower, columns)):
                raise UnsupportedOnSparkError(
                    f"a second column named {min(duplicate_names)}", "give each column a unique name"
                )
            columns |= named_values

        def translate_condition(name: str) -> SqlExpr | None:
            return translator.translate_condition(node.args[name].this) if node.args.get(name) else None

        def translate_key(key: SqlExpr, key_translator: ScalarTranslator) -> SqlExpr:
            value = list(columns.values())[key.to_py() - 1] if key.is_int else key_translator.translate_scalar(key)
            # Spark would interpret a numeric literal as a column position.
            return call("coalesce", value.expression) if value.expression.is_number else value.expression

        def translate_sort_key(order_key: SqlExpr) -> SqlExpr:
            positions = {name.lower(): position for position, name in enumerate(columns, 1)}
            is_named = isinstance(order_key, exp.Column) and not order_key.table and order_key.name.lower() in positions
            if is_named or order_key.is_int:
                return build.column(
                    list(columns)[(positions[order_key.name.lower()] if is_named else order_key.to_py()) - 1]
                )
            return translate_key(order_key, message_translator if is_outermost else translator)

        for name, supported_keys in (("group", ["expressions"]), ("distinct", []), ("limit", ["expression"])):
            if node.args.get(name):
                _check_supported_args(node.args[name], *supported_keys)
        if (limit := node.args.get("limit")) and not limit.expression.is_int:
            raise UnsupportedOnSparkError("a LIMIT that is not a number")
        select = build.select(
            {_validate_name(name): value.expression for name, value in columns.items()},
            source,
            alias,
            joins=joins,
            where=translate_condition("where"),
            group_by=[translate_key(group_key, translator) for group_key in _get_clause_expressions(node, "group")],
            having=translate_condition("having"),
            order_by=[
                _translate_ordering(sort_key, translate_sort_key) for sort_key in _get_clause_expressions(node, "order")
            ],
            distinct=bool(node.args.get("distinct")),
            limit=limit and limit.expression.to_py(),
        )
        select.set("laterals", [_build_parallel_unnest(unnested_lists)] if unnested_lists else None)
        canonical_names: dict[str, str] = {}
        if not any(map(node.args.get, ("group", "having", "order", "distinct"))):
            self._prunable_selects |= {id(select): select} if node.is_star else {}
            names_by_expression = {value.expression: name for name, value in reversed(columns.items())}
            canonical_names = {name: names_by_expression[value.expression] for name, value in columns.items()}
        return SparkRelation(select, {name: value.sql_type for name, value in columns.items()}, canonical_names)

    def _get_column_names(self, table: exp.Table) -> Collection[str]:
        relation = self._resolve_relation(exp.Table(**{**table.args, "alias": None}))
        return relation.columns if relation else ()

    def _translate_join(self, node: exp.Join, scope: _QueryScope, translator: ScalarTranslator) -> exp.Join:
        _check_supported_args(node, "this", "on", "side", "kind")
        if node.side not in ("", "LEFT") or node.kind not in ("", "INNER", "OUTER", "CROSS", "ANTI"):
            raise UnsupportedOnSparkError(f"a {node.side or node.kind} JOIN")
        source, alias = self._translate_from_item(node.this, scope)
        condition = translator.translate_condition(on) if (on := node.args.get("on")) else None
        if node.kind == "ANTI":
            scope.from_items.popitem()
        return build.join(source, alias, condition, node.side or node.kind)

    def _translate_in_scope(self, scope: _QueryScope, node: SqlExpr) -> SparkValue:
        """Translate an expression that depends on `scope`: a column, a window function or a subquery."""
        if isinstance(node, exp.Column):
            return scope.resolve_column(node)
        translator = ScalarTranslator(self._constants, partial(self._translate_in_scope, scope))
        if isinstance(node, exp.Window):
            return _translate_window(node, translator)
        query = node.args.get("query") if isinstance(node, exp.In) else node
        if query is None:
            raise UnsupportedOnSparkError("IN a list")
        expression, columns, _ = self._translate_query(query, scope)
        (name, sql_type), *_ = columns.items()
        if query is node:
            return SparkValue(build.scalar_subquery(expression), sql_type)
        operand, candidate = translator.unify_types(
            [translator.translate_expression(node.this), SparkValue(build.column(name, "t"), sql_type)]
        )
        choices = build.scalar_subquery(build.select({name: candidate.expression}, expression))
        return SparkValue(exp.In(this=build.parenthesize(operand.expression), query=choices), "BOOLEAN")


def _get_clause_expressions(node: SqlExpr, clause: str) -> Sequence[SqlExpr]:
    return node.args[clause].expressions if node.args.get(clause) else ()


def _translate_ordering(node: SqlExpr, translate: Callable[[SqlExpr], SqlExpr]) -> SqlExpr:
    """Translate an ORDER BY term. By default, DuckDB sorts NULL last."""
    arguments = node.args if isinstance(node, exp.Ordered) else {"this": node}
    return exp.Ordered(
        this=translate(arguments["this"]), desc=arguments.get("desc"), nulls_first=arguments.get("nulls_first")
    )


def _translate_window(node: exp.Window, translator: ScalarTranslator) -> SparkValue:
    _check_supported_args(node, "this", "partition_by", "order", "over")
    order = [
        _translate_ordering(sort_key, lambda key: translator.translate_scalar(key).expression)
        for sort_key in _get_clause_expressions(node, "order")
    ]
    if isinstance(node.this, exp.RowNumber) and not order:
        fix = "Spark's rows have no order: name the columns that identify the class's rows with `key:`"
        raise UnsupportedOnSparkError("a row's position", fix)
    if not isinstance(node.this, exp.RowNumber | exp.Count):
        raise UnsupportedOnSparkError("a window function other than row_number() and count()")
    window = exp.Window(
        this=call("row_number")
        if isinstance(node.this, exp.RowNumber)
        else translator.translate_expression(node.this).expression,
        partition_by=get_expressions(map(translator.translate_scalar, node.args.get("partition_by") or ())),
        order=exp.Order(expressions=order) if order else None,
        over="OVER",
    )
    return SparkValue(build.cast(window, "BIGINT"), "BIGINT")


def _build_parallel_unnest(lists: Mapping[str, SparkValue]) -> SqlExpr:
    """Build a LATERAL VIEW that unnests `lists` in parallel, as DuckDB does with several `unnest` calls in one
    SELECT.
    """
    if len({len(list_value.items or ()) for list_value in lists.values()}) > 1 or not all(
        list_value.items for list_value in lists.values()
    ):
        raise UnsupportedOnSparkError("unnest() of a list that is not a list literal")
    rows = (
        call(
            "named_struct",
            *(
                part
                for name, item in zip(lists, row, strict=True)
                for part in (build_string_literal(name), item.expression)
            ),
        )
        for row in zip(*(list_value.items or () for list_value in lists.values()), strict=True)
    )
    alias = exp.TableAlias(this=build.identifier("prmdb_items"), columns=list(map(build.identifier, lists)))
    return exp.Lateral(this=call("inline", call("array", *rows)), view=True, alias=alias)


def _count_nodes(node: SqlExpr, cache: dict[int, int]) -> int:
    """Return the node count of `node` once rendered, in which a shared subtree counts at each occurrence."""
    if id(node) not in cache:
        cache[id(node)] = 1 + sum(_count_nodes(child, cache) for child in node.iter_expressions())
    return cache[id(node)]
