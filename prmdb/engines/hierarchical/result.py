"""The marginals of a hierarchical plan, fetched from the database on demand."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from sqlglot import exp

from prmdb.engines.results import (
    SparseMarginals,
    build_key_text,
    compute_state_scores,
    make_dense_columns,
    require_result_memory,
    sparsify_marginals,
)
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import DiscreteDomain, FactorTemplate
from prmdb.skeleton.rows import PARTITION_COLUMN, Relation, count_rows
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database


class MarginalSource(Protocol):
    """Exact marginals that `database` holds or can compute."""

    @property
    def database(self) -> Database: ...

    @property
    def states(self) -> Mapping[FactorTemplate, DiscreteDomain]: ...

    def build_marginals_query(
        self, relation: Relation, templates: Sequence[FactorTemplate], row_filter: SqlExpr | None
    ) -> SqlExpr:
        """Build the rows that pass `row_filter`: keys k0, k1, …, and in pN_S state S of `templates[N]`."""


class HierarchicalResult:
    """The result of a hierarchical plan or of batches, whose marginals stay in the database until they are fetched."""

    method = "exact"
    notes: tuple[str, ...] = ()

    def __init__(self, sql_executor: MarginalSource, log_evidence: float | None) -> None:
        self.sql_executor, self.log_evidence = sql_executor, log_evidence

    def get_marginals(self, target: QueryTarget, top: int | None) -> tuple[Any, SparseMarginals]:
        """Return the keys, as text, and the marginals of the instances of `target`, or of the `top` by
        posterior mean.
        """
        arrays, entries = self.fetch_marginals(target, top)
        return arrays["key"], entries

    def fetch_marginals(self, target: QueryTarget, top: int | None = None) -> tuple[dict[str, Any], SparseMarginals]:
        """Return the fetched columns and the marginals of `target`. The columns include `key`, and PARTITION if
        present.
        """
        relation, states = target.template.relation, self.sql_executor.states[target.template]
        keys = [build.column(f"k{index}") for index in range(len(relation.key))]
        names = make_dense_columns(0, states, False).probabilities
        columns = {"key": build_key_text(keys), **{name: build.column(name) for name in names}}
        columns |= {PARTITION_COLUMN: build.column(PARTITION_COLUMN)} if relation.is_partitioned else {}
        marginals = self.sql_executor.build_marginals_query(relation, [target.template], target.row_filter)
        order_by: list[SqlExpr] = list(keys)
        if top:
            scored_columns = [
                (build.column(name), score)
                for name, score in zip(names, compute_state_scores(states), strict=True)
                if score is not None
            ]
            total = build.sum_of(
                build.binary(exp.Mul, probability, build.literal(score)) for probability, score in scored_columns
            )
            mass = build.sum_of(probability for probability, _ in scored_columns)
            order_by.insert(
                0, build.template("CASE WHEN $mass > 0 THEN -round($total / $mass, 12) END", total=total, mass=mass)
            )
        row_count = min(
            count_rows(self.sql_executor.database, {relation: target.row_filter})[relation], top or sys.maxsize
        )
        require_result_memory(target.template, row_count, row_count * len(names))
        arrays = self.sql_executor.database.fetch_arrays(
            build.select(columns, marginals, order_by=order_by, limit=top and int(top))
        )
        matrix = np.column_stack([arrays[name] for name in names])
        return arrays, sparsify_marginals(target.template, states, matrix, np.zeros_like(matrix))
