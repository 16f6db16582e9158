"""Derived relations for aggregates: the paths of a multi-valued slot chain, and GROUP BY aggregates of columns."""

from collections.abc import Hashable

from prmdb.errors import translate_sql_errors
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.classes import ModelClass, Skeleton, SlotStep
from prmdb.skeleton.rows import (
    PARTITION_COLUMN,
    ColumnRef,
    JoinPath,
    ManyToOneJoin,
    Relation,
    get_structural_key,
    make_symbol,
    rebase_expression,
    select_from,
)
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.types import is_integer, is_numeric

# Rounds to 15 significant digits, as for states, so that the mean of 3.3, 3.3 and 2.4 is exactly 3.
ROUNDING_SQL = "CAST(printf('%.15g', {}) AS DOUBLE)"


class PathRelation:
    """One row for each path that follows `steps` from the end of the join path `prefix` of an `owner` row.

    Attributes:
        relation: The paths, keyed by the owner and by the instance that each inverse step reaches.
        owner_join: The join from a path to its owner.
        paths_by_step: For the index of each inverse step, the join path from a path to the instance at that step.
        reference_uses: The references that the steps follow, for integrity checks.
    """

    def __init__(self, skeleton: Skeleton, owner: Relation, prefix: JoinPath, steps: tuple[SlotStep, ...]) -> None:
        self.relation = owner
        self.reference_uses: list[ReferenceUse] = []
        self.paths_by_step: dict[int, JoinPath] = {}
        step_relations = {-1: owner}
        chain = prefix
        for index, step in enumerate(steps):
            if not step.is_inverse:
                chain = (*chain, step.join)
                self.reference_uses.append(ReferenceUse(self.relation, chain, None))
                continue
            step_relations[index] = step.join.source
            self.reference_uses.append(
                ReferenceUse(step.join.source, (step.join,), step.model_class.build_membership())
            )
            self.relation = self._join_inverse_step(skeleton, chain, step)
            keys = iter(self.relation.build_key_columns())
            joins = {
                step_index: ManyToOneJoin(
                    step_relation.name,
                    self.relation,
                    step_relation,
                    tuple(next(keys) for _ in step_relation.key),
                    step_relation.build_key_columns(),
                    is_total=True,
                )
                for step_index, step_relation in step_relations.items()
            }
            self.owner_join = joins.pop(-1)
            self.paths_by_step = {step_index: (join,) for step_index, join in joins.items()}
            chain = self.paths_by_step[index]

    def _join_inverse_step(self, skeleton: Skeleton, chain: JoinPath, step: SlotStep) -> Relation:
        """Return the current paths, joined to the rows that the inverse `step` reaches from the end of `chain`."""
        previous, referrers = self.relation, step.join.source
        types = [relation.columns[column] for relation in (previous, referrers) for column in relation.key]
        names = [f"k{index}" for index in range(len(types))]
        previous_keys, referrer_keys = names[: len(previous.key)], names[len(previous.key) :]
        join_columns = [f"m{index}" for index in range(len(step.join.source_keys))]
        target_keys = [rebase_expression(chain, key) for key in step.join.target_keys]
        partition_columns = dict(zip([PARTITION_COLUMN], previous.build_partition_columns(), strict=False))
        left = select_from(
            previous,
            dict(zip(previous_keys + join_columns, [*previous.build_key_columns(), *target_keys], strict=True))
            | partition_columns,
        )
        referrer_columns = dict(
            zip(referrer_keys + join_columns, [*referrers.build_key_columns(), *step.join.source_keys], strict=True)
        )
        right = select_from(referrers, referrer_columns, step.model_class.build_membership())
        join_condition = build.all_of(
            build.equal(build.column(name, "t"), build.column(name, "member")) for name in join_columns
        )
        query = build.select(
            {name: build.column(name) for name in [*names, *partition_columns]},
            left,
            joins=[build.join(right, "member", join_condition)],
        )
        table_expression = query if skeleton.live else skeleton.database.create_temp_table(query)[0]
        name, columns = f"{previous.name} to {referrers.name}", dict(zip(names, types, strict=True))
        return Relation(name, table_expression, columns, tuple(names), is_partitioned=previous.is_partitioned)


class GroupRelation(Relation):
    """The groups of the rows of `model_class`. `join` maps a row to the group whose label equals the row's `label`."""

    def __init__(self, model_class: ModelClass, table: SqlExpr, label: SqlExpr) -> None:
        source, columns = model_class.relation, {"rank": "BIGINT", "label": "VARCHAR"}
        super().__init__(f"groups of {model_class.name}", table, columns, tuple(columns), "", source.is_partitioned)
        self.model_class, self.has_visible_keys = model_class, False
        self.join = ManyToOneJoin("group", source, self, (label,), self.build_key_columns()[1:], is_partial=True)


class _PathRelationCache(dict[tuple[Relation, JoinPath, tuple[SlotStep, ...]], PathRelation]):
    """The path relations, by owner, prefix and steps."""


class _ColumnAggregateCache(dict[tuple[str, ManyToOneJoin, Hashable], ManyToOneJoin]):
    """The joins to GROUP BY results, by aggregate function, join and structural key of the term."""


def get_path_relation(
    skeleton: Skeleton, owner: Relation, prefix: JoinPath, steps: tuple[SlotStep, ...]
) -> PathRelation:
    """Return the `PathRelation` for these arguments, which is cached in `skeleton`."""
    cache = skeleton.get_cache(_PathRelationCache)
    if (owner, prefix, steps) not in cache:
        cache[owner, prefix, steps] = PathRelation(skeleton, owner, prefix, steps)
    return cache[owner, prefix, steps]


def build_column_aggregate(
    skeleton: Skeleton, function: str, join: ManyToOneJoin, term: SqlExpr, location: str
) -> SqlExpr:
    """Aggregate the deterministic `term` over the source rows of `join`, and return it as a column of the target.

    The result is NULL for a target row with no source rows. The `function` "list" orders its elements by key.
    """
    cache, cache_key = skeleton.get_cache(_ColumnAggregateCache), (function, join, get_structural_key(term))
    if cache_key not in cache:
        owner_keys = {f"k{index}": source_key for index, source_key in enumerate(join.source_keys)}
        keys = {name: build.column(name) for name in owner_keys}
        with translate_sql_errors(location, "correct the aggregate's argument"):
            order_column = {"place": join.source.build_key_columns()[-1]} if function == "list" else {}
            terms = select_from(join.source, {**owner_keys, **order_column, "term": term})
            if function == "mode":
                count_columns = {**keys, "term": build.column("term"), "times": build.template("count(term)")}
                terms = build.select(count_columns, terms, group_by=[*keys.values(), build.column("term")])
            value = build.template(_get_aggregate_sql(function, skeleton.infer_type(join.source, term)))
            query = build.select({**keys, "value": value}, terms, group_by=list(keys.values()))
            relation = Relation(
                f"{function} of {join.source.name}", query, skeleton.database.get_column_types(query), tuple(keys)
            )
        cache[cache_key] = ManyToOneJoin(
            function, join.target, relation, join.target_keys, relation.build_key_columns(), is_partial=True
        )
    return make_symbol(ColumnRef((cache[cache_key],), "value"))


def _get_aggregate_sql(function: str, term_type: str) -> str:
    """Return the SQL text that applies `function` to the column `term` of type `term_type`."""
    if function == "list":
        return "list(term ORDER BY place)"
    if function == "mode":
        return "first(term ORDER BY times DESC, term)"
    if function == "median" and not is_numeric(term_type):
        return "quantile_disc(term, 0.5)"
    sql = "median(CAST(term AS DOUBLE))" if function == "median" else f"{function}(term)"
    is_inexact = function in ("avg", "median") or (function == "sum" and term_type in ("FLOAT", "DOUBLE"))
    if is_inexact and is_numeric(term_type) and not is_integer(term_type):
        return ROUNDING_SQL.format(sql)
    return sql
