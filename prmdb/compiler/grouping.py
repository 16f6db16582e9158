"""`--group-by`: a relation with a row for each group of a class's rows, on which aggregates are compiled."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.resolver import ResolutionContext
from prmdb.compiler.scope import iter_outermost_terms
from prmdb.errors import QuestionError, RefusedError, translate_sql_errors
from prmdb.model.expressions import is_aggregate, parse_expression
from prmdb.skeleton.aggregate_rows import GroupRelation
from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.rows import PARTITION_COLUMN, select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr, column, literal, template
from prmdb_sql.option_names import format_option, quote_option

# The rank of a group that only a scenario has.
_NEW_GROUP_RANK = 2**62

_PARTITIONED_GROUPS_SQL = """
    SELECT prmdb_scenario, rank, label FROM $root, $baseline
    UNION SELECT prmdb_scenario, coalesce(rank, $new_rank), label FROM $groups LEFT JOIN $baseline USING (label)"""
_UNPARTITIONED_GROUPS_SQL = """
    SELECT coalesce(rank, $new_rank) AS rank, label FROM (SELECT label FROM $groups UNION SELECT label FROM $baseline)
    LEFT JOIN $baseline USING (label)"""


class _GroupRelationCache(dict[ModelClass, GroupRelation]):
    """The groups of each class."""


class Grouping:
    """The plain expressions `texts` of one run, and the groups that they have defined so far.

    A class's groups must first be compiled without an overlay. An overlay then has those groups, even if its scenario
    leaves them empty, and any new ones. A group's key is its rank in the order of the values, and a label of them.
    """

    def __init__(self, texts: Sequence[str] = ()) -> None:
        self.texts = tuple(dict.fromkeys(texts))
        self._baseline_tables: dict[str, SqlExpr] = {}
        self._values_by_label: dict[str, tuple[Any, ...]] = {}

    def check_targets(self, query: CompiledQuery, target_texts: Sequence[str]) -> None:
        """Raise unless there is no grouping, or it applies to one of `target_texts`."""
        if self.texts and query.skeleton.source.is_remote:
            fix = f"leave out {quote_option('group_by')}, or run on Parquet files of the tables"
            raise RefusedError(format_option("group_by"), "it is not supported on Spark", fix)
        if self.texts and not [groups for text in target_texts if (groups := self.get_groups(query, text))]:
            problem = "it splits an aggregate over a whole class, and no expression is one"
            raise QuestionError(format_option("group_by"), problem, "ask for one, as in count_if(Class.attribute)")

    def get_groups(self, query: CompiledQuery, target_text: str) -> GroupRelation | None:
        """Return the groups of the first class over which `target_text` aggregates, or None if it is not grouped."""
        if not self.texts:
            return None
        expression, classes = (
            parse_expression(target_text, f"query {target_text}", QuestionError),
            query.skeleton.classes,
        )
        class_names = {
            placeholder: chain[0].name.lower()
            for placeholder, chain in expression.chains.items()
            if chain[0].key is None and chain[0].name.lower() in classes
        }
        terms = iter_outermost_terms(expression.tree)
        if not class_names or any(term.name in class_names for term in terms if not is_aggregate(term)):
            return None
        model_class, cache = classes[next(iter(class_names.values()))], query.skeleton.get_cache(_GroupRelationCache)
        if model_class not in cache:
            cache[model_class] = self._create_groups(query, model_class)
        return cache[model_class]

    def _create_groups(self, query: CompiledQuery, model_class: ModelClass) -> GroupRelation:
        skeleton, relation, values = query.skeleton, model_class.relation, {}
        for index, text in enumerate(self.texts):
            context = ResolutionContext(model_class, format_option("group_by", text), QuestionError, columns_only=True)
            values[f"v{index}"] = query.binder.bind_plain(
                parse_expression(text, context.location, QuestionError),
                query.create_row_scope(model_class, context),
                "group by columns of the row, or of the rows that it refers to",
            )
        # Hexadecimal digits need no quoting in a key, and keep NULL apart from every text.
        label = build.call(
            "concat_ws",
            literal("-"),
            *(template("coalesce(hex(CAST($x AS TEXT)), 'n') || '.'", x=value) for value in values.values()),
        )
        partition = dict(zip([PARTITION_COLUMN], relation.build_partition_columns(), strict=False))
        rows = select_from(relation, {"label": label, **partition, **values}, model_class.build_membership())
        with translate_sql_errors(format_option("group_by"), "correct the expression", QuestionError):
            groups = skeleton.database.materialize_query(
                build.select(
                    {name: column(name) for name in ("label", *partition)}
                    | {name: build.call("first", column(name)) for name in values},
                    rows,
                    group_by=[column(name) for name in ("label", *partition)],
                )
            )
        value_select = build.select({name: column(name) for name in ("label", *values)}, groups, distinct=True)
        self._values_by_label |= {row[0]: row[1:] for row in skeleton.database.fetch_rows(value_select)}
        if skeleton.overlay:
            ranked = template(
                _PARTITIONED_GROUPS_SQL if partition else _UNPARTITIONED_GROUPS_SQL,
                root=skeleton.root_relation.table_expression,
                groups=groups,
                baseline=self._baseline_tables[model_class.name],
                new_rank=literal(_NEW_GROUP_RANK),
            )
            return GroupRelation(model_class, skeleton.database.materialize_query(ranked), label)
        rank = template("row_number() OVER (ORDER BY 0) - 1")
        rank.this.args["order"].set("expressions", [*map(column, values), column("label")])
        table = skeleton.database.materialize_query(build.select({"rank": rank, "label": column("label")}, groups))
        self._baseline_tables[model_class.name] = table
        return GroupRelation(model_class, table, label)

    def build_columns(self, keys: Sequence[str | None]) -> dict[str, np.ndarray]:
        """Return the value of each expression for each of the group `keys`. It is None for a key that is None."""
        nulls = (None,) * len(self.texts)
        rows = [self._values_by_label[key.partition(", ")[2]] if key else nulls for key in keys]
        return {text: np.fromiter((row[index] for row in rows), object) for index, text in enumerate(self.texts)}
