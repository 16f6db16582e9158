"""Relations, many-to-one joins between them, and symbolic SQL over join paths.

A symbolic expression is a sqlglot tree whose placeholders contain Python objects (symbols), such as `ColumnRef`.
`SelectBuilder` resolves the symbols to columns, and adds the joins that they need.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from sqlglot import exp

from prmdb.skeleton.small_tables import ColumnArrays
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database

# The column that identifies a row's scenario, in a relation that contains the rows of several scenarios.
PARTITION_COLUMN = "prmdb_scenario"
BASELINE_PARTITION = -1
# These make up most of an expression and never contain a symbol, so traversal skips them.
_LEAF_TYPES = frozenset([exp.Literal, exp.Identifier, exp.Var, str, bool])


class Relation:
    """The rows of a class hierarchy, or rows derived from them. Compared by identity.

    Attributes:
        table_expression: The table or query that produces the rows.
        columns: The SQL type of each column.
        key: The names of the key columns.
        location: The name of the relation in error messages.
        is_partitioned: Whether the rows belong to several scenarios, which `PARTITION_COLUMN` distinguishes.
        inherits_baseline: Whether a partition holds only some rows, and takes the others from `BASELINE_PARTITION`.
        is_key_verified: Whether the key is known to be unique and non-NULL without an integrity check.
        estimated_row_count: The size that is known without a scan, or 0.
        load_arrays: Returns some of the columns in NumPy, or None if the rows stay in the database.
    """

    def __init__(
        self,
        name: str,
        table_expression: SqlExpr,
        columns: Mapping[str, str],
        key: tuple[str, ...],
        location: str = "",
        is_partitioned: bool = False,
    ) -> None:
        self.name = name
        self.table_expression = table_expression
        self.columns = columns
        self.key = key
        self.location = location or name
        self.is_partitioned = is_partitioned
        self.inherits_baseline = False
        self.is_key_verified = True
        # Whether the key values are meaningful to the user, and can identify rows in output.
        self.has_visible_keys = True
        self.estimated_row_count = 0
        self.load_arrays: Callable[[], ColumnArrays | None] = lambda: None

    def __repr__(self) -> str:
        return self.name

    def build_key_columns(self, chain: JoinPath = ()) -> tuple[SqlExpr, ...]:
        """Return symbols for the key columns, as read through `chain`, a join path that ends at this relation."""
        return tuple(make_symbol(ColumnRef(chain, column)) for column in self.key)

    def build_partition_columns(self) -> tuple[SqlExpr, ...]:
        """Return the symbol for `PARTITION_COLUMN` in a tuple, which is empty if the relation is not partitioned."""
        return (make_symbol(ColumnRef((), PARTITION_COLUMN)),) if self.is_partitioned else ()

    def build_key_text(self, chain: JoinPath = ()) -> SqlExpr:
        """Build SQL for the key as results display it, read through the join path `chain`."""
        return build_composite_key_text(self.build_key_columns(chain))


class ManyToOneJoin:
    """Joins each row of `source` to at most one row of `target`: that whose `target_keys` equal its `source_keys`.

    Attributes:
        key_width: The number of keys, excluding the partition column.
        required_condition: The predicate on source rows under which a NULL in `source_keys` is a data error.
        is_partial: Whether a source row may have no matching target row.
        may_dangle: Whether non-NULL source keys must be checked against `target`.
        may_be_null: Whether required source keys must be checked for NULL.
    """

    def __init__(
        self,
        name: str,
        source: Relation,
        target: Relation,
        source_keys: tuple[SqlExpr, ...],
        target_keys: tuple[SqlExpr, ...],
        *,
        required_condition: SqlExpr | None = None,
        is_total: bool = False,
        is_partial: bool = False,
        follows_inheritance: bool = True,
    ) -> None:
        self.name = name
        self.source = source
        self.target = target
        self.key_width = len(source_keys)
        # A join matches only rows of the same scenario.
        partition_keys = source.build_partition_columns() if target.is_partitioned else ()
        self.source_keys = source_keys + partition_keys
        self.target_keys = target_keys + partition_keys
        if partition_keys and target.inherits_baseline and follows_inheritance:
            own_join = ManyToOneJoin(name, source, target, source_keys, target_keys, follows_inheritance=False)
            own_partition = make_symbol(ColumnRef((own_join,), PARTITION_COLUMN))
            self.source_keys = (*source_keys, build.call("coalesce", own_partition, build.literal(BASELINE_PARTITION)))
        self.required_condition = required_condition
        # Whether every source row has a target row, once the integrity checks have passed.
        self.is_total = is_total
        self.is_partial = is_partial
        self.may_dangle = False
        self.may_be_null = required_condition is not None

    def __repr__(self) -> str:
        return self.name


JoinPath = tuple[ManyToOneJoin, ...]


class ColumnRef(NamedTuple):
    """A symbol for `column` of the row at the end of the join path `chain`."""

    chain: JoinPath
    column: str


class LazyPredicate(NamedTuple):
    """A symbol for a predicate on the row at the end of the join path `chain`, built when SQL is generated."""

    chain: JoinPath
    build_condition: Callable[[], SqlExpr]


def make_symbol(symbol: Hashable) -> SqlExpr:
    """Wrap `symbol` in a placeholder node, which is resolved when SQL is generated."""
    return exp.Placeholder(this=symbol)


def get_symbol(expression: SqlExpr) -> Any:
    """Return the symbol that `expression` wraps, or None if it is not a placeholder."""
    return expression.args["this"] if isinstance(expression, exp.Placeholder) else None


def find_symbols(expression: SqlExpr, *symbol_types: type) -> list[Any]:
    """Return the distinct symbols of `symbol_types` in `expression`, in order of appearance."""
    seen: dict[Any, None] = {}
    stack: list[Any] = [expression]
    while stack:
        if (node := stack.pop()) is None or type(node) in _LEAF_TYPES:
            continue
        if type(node) is list:
            stack += node[::-1]
        elif type(node) is exp.Placeholder:
            seen[node.args["this"]] = None
        elif isinstance(node, exp.Expr):
            stack += reversed(node.args.values())
    return [symbol for symbol in seen if isinstance(symbol, symbol_types)]


def get_structural_key(value: object) -> Hashable:
    """Return a hashable key that is equal for structurally identical expressions with equal annotations."""
    if isinstance(value, exp.Expr):
        arguments = value.args.items()
        return (
            type(value),
            build.get_annotation(value, object),
            *(
                (key, get_structural_key(argument))
                for key, argument in arguments
                if argument is not None and argument != []
            ),
        )
    return tuple(map(get_structural_key, value)) if isinstance(value, list) else value


def rebase_expression(chain: JoinPath, expression: SqlExpr) -> SqlExpr:
    """Rewrite `expression`, which is relative to the target of the join path `chain`, to be relative to its source."""

    def rebase_symbol(node: SqlExpr) -> SqlExpr | None:
        symbol = get_symbol(node)
        return make_symbol(symbol._replace(chain=chain + symbol.chain)) if hasattr(symbol, "chain") else None

    return build.rewrite_tree(expression, rebase_symbol) if chain else expression


def build_target_exists(chain: JoinPath) -> SqlExpr:
    """Build a predicate that is true where the join path `chain` reaches a row."""
    if not chain:
        return build.literal(True)
    return build.not_(build.is_null(rebase_expression(chain, chain[-1].target_keys[0])))


def build_composite_key_text(key_columns: tuple[SqlExpr, ...]) -> SqlExpr:
    """Build SQL that joins `key_columns` with ", ", as results display a key. It is NULL if any column is."""
    texts = [build.cast(column, "VARCHAR") for column in key_columns]
    separated = [piece for text in texts for piece in (build.literal(", "), text)][1:]
    return build.fold_balanced(exp.DPipe, separated, None)


class SelectBuilder:
    """Builds one SELECT over a relation, with one LEFT JOIN for each distinct join path that its expressions use."""

    def __init__(self, relation: Relation) -> None:
        self.relation = relation
        self.joins: list[exp.Join] = []
        self._aliases: dict[JoinPath, str] = {(): "_r0"}

    def resolve_expression(self, expression: SqlExpr) -> SqlExpr:
        """Return `expression` with its column and predicate symbols resolved, and add the joins that they need."""
        return build.rewrite_tree(expression, self._resolve_symbol)

    def _resolve_symbol(self, node: SqlExpr) -> SqlExpr | None:
        symbol = get_symbol(node)
        if isinstance(symbol, ColumnRef):
            return build.column(symbol.column, self._get_alias(symbol.chain))
        if isinstance(symbol, LazyPredicate):
            return build.parenthesize(
                self.resolve_expression(rebase_expression(symbol.chain, symbol.build_condition()))
            )
        return None

    def _get_alias(self, chain: JoinPath) -> str:
        """Return the table alias of the target of `chain`, adding its join on first use."""
        if chain not in self._aliases:
            join = chain[-1]
            source_keys = [self.resolve_expression(rebase_expression(chain[:-1], key)) for key in join.source_keys]
            alias = self._aliases[chain] = f"_r{len(self._aliases)}"
            target_keys = [self.resolve_expression(rebase_expression(chain, key)) for key in join.target_keys]
            condition = build.all_of(map(build.equal, source_keys, target_keys, strict=False))
            self.joins.append(build.join(join.target.table_expression, alias, condition, "LEFT"))
        return self._aliases[chain]

    def list_joins(self) -> list[ManyToOneJoin]:
        """Return the last join of each join path that the resolved expressions use."""
        return [chain[-1] for chain in self._aliases if chain]

    def build_select(self, columns: Mapping[str, SqlExpr], where: SqlExpr | None = None, **clauses: Any) -> exp.Select:
        resolved = {label: self.resolve_expression(expression) for label, expression in columns.items()}
        condition = None if where is None else self.resolve_expression(where)
        return build.select(
            resolved, self.relation.table_expression, "_r0", joins=self.joins, where=condition, **clauses
        )


def select_from(
    relation: Relation, columns: Mapping[str, SqlExpr], where: SqlExpr | None = None, **clauses: Any
) -> exp.Select:
    """Build a SELECT of the symbolic `columns` from the rows of `relation` that satisfy `where`."""
    return SelectBuilder(relation).build_select(columns, where, **clauses)


def count_rows(database: Database, conditions: Mapping[Relation, SqlExpr | None]) -> dict[Relation, int]:
    """Count, in one statement, the rows of each relation that satisfy its condition. None selects all rows."""
    queries = (
        select_from(relation, {"n": build.template("count(*)")}, condition)
        for relation, condition in conditions.items()
    )
    counts = {f"n{index}": build.scalar_subquery(query) for index, query in enumerate(queries)}
    return dict(zip(conditions, database.fetch_rows(build.select(counts))[0], strict=True)) if counts else {}
