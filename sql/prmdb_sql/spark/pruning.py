"""Projection pushdown: removes unused columns, because Spark analyses every column of every subquery before pruning
any.
"""

from collections.abc import Collection, Mapping

from sqlglot import exp

from prmdb_sql.build import SqlExpr


def prune_columns(query: SqlExpr, ctes: Mapping[str, SqlExpr], prunable_ids: Collection[int]) -> None:
    """Remove the unused columns, in place, from the SELECTs in `query` and `ctes` whose `id` is in `prunable_ids`.

    Every column must be qualified by a table alias.
    """
    required_columns: dict[str, set[str]] = {name: set() for name in ctes}

    def prune_query(node: SqlExpr, required_names: set[str] | None) -> None:
        if required_names is not None and id(node) in prunable_ids:
            node.set(
                "expressions",
                [projection for projection in node.expressions if projection.alias in required_names]
                or node.expressions[:1],
            )
        if isinstance(node, exp.Union):
            prune_query(node.this.this, None)
            prune_query(node.expression.this, None)
            return
        from_items = [clause.this for clause in (node.args.get("from_"), *(node.args.get("joins") or ())) if clause]
        used_columns: dict[str, set[str]] = {from_item.alias: set() for from_item in from_items}
        for descendant in node.dfs(prune=lambda child: any(child is from_item for from_item in from_items)):
            if isinstance(descendant, exp.Column) and descendant.table in used_columns:
                used_columns[descendant.table].add(descendant.name)
            elif (
                isinstance(descendant, exp.Table)
                and descendant.name in required_columns
                and descendant.alias not in used_columns
            ):
                required_columns[descendant.name] |= {
                    projection.alias for projection in getattr(ctes[descendant.name], "selects", ())
                }
        for from_item in from_items:
            if isinstance(from_item, exp.Subquery):
                prune_query(from_item.this, used_columns[from_item.alias])
            elif from_item.name in required_columns:
                required_columns[from_item.name] |= used_columns[from_item.alias]

    prune_query(query, None)
    for name in reversed(list(ctes)):
        prune_query(ctes[name], required_columns[name])
