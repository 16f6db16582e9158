"""Batched evaluation, in one SQL statement, of CPDs that differ only in their numeric literals.

An imported network has thousands of attributes and one row, so one statement per attribute would dominate its run time.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from sqlglot import exp

from prmdb.arrays import FloatArray, compute_offsets, concat_ints, split_batches
from prmdb.errors import PrmdbError
from prmdb.ir import cpd_evaluation
from prmdb.ir.cpd_evaluation import InvalidCpdError, ParentConfigurations
from prmdb.ir.templates import DiscreteDomain, FactorTemplate, StochasticCpd
from prmdb.skeleton.rows import get_symbol, make_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database

_MAX_BATCH_CONFIGURATIONS = 100_000


def _extract_numeric_literal(expression: SqlExpr) -> int | float | None:
    """Return the literal of `CAST(0.5 AS DOUBLE)` or `x IS NOT DISTINCT FROM 3`, or None for other expressions.

    In these two forms, replacing the literal with a column preserves the semantics.
    """
    if type(expression) is exp.Cast and expression.args["to"].name == "DOUBLE" and _is_numeric_literal(expression.this):
        return float(expression.this.name)
    if type(expression) is exp.NullSafeEQ and _is_numeric_literal(expression.expression):
        return int(text) if (text := expression.expression.name).isdecimal() and len(text) < 10 else None
    return None


def _is_numeric_literal(expression: SqlExpr) -> bool:
    return (
        type(expression) is exp.Literal
        and not expression.is_string
        and expression.name.replace(".", "").replace("e-", "").isdecimal()
    )


def _parameterize_cpd(
    template: FactorTemplate, configurations: ParentConfigurations
) -> tuple[Hashable, list[int | float]]:
    """Return a structural key of the CPD, with literals removed and parents replaced by their indices, and the
    literals.
    """
    parent_indices = {parent: index for index, parent in enumerate(configurations.parents)}
    literals: list[int | float] = []

    def build_key(subexpression: Any) -> Hashable:
        if type(subexpression) is list:
            return tuple(map(build_key, subexpression))
        if not isinstance(subexpression, exp.Expr):
            return subexpression
        if type(subexpression) is exp.Placeholder:
            return exp.Placeholder, parent_indices.get(subexpression.this, subexpression.this)
        if (literal := _extract_numeric_literal(subexpression)) is None:
            return type(subexpression), *[
                (key, build_key(argument)) for key, argument in subexpression.args.items() if argument is not None
            ]
        literals.append(literal)
        return float if isinstance(literal, float) else (int, build_key(subexpression.this))

    states = [states for states, _ in configurations.parents.values()]
    return (build_key(list(template.get_expressions())), repr((template.declared_states, states))), literals


def _evaluate_batch(
    database: Database, members: list[tuple[FactorTemplate, ParentConfigurations, list[int | float]]]
) -> list[FloatArray]:
    """Evaluate the CPDs of all `members` in one statement, and return each one's log probabilities.

    The statement uses the first member's CPD, with each literal replaced by an extra parent whose states are the
    members' values of that literal.
    """
    (first_template, first_configurations, literals), sizes = (
        members[0],
        concat_ints([configurations.size for _, configurations, _ in members]),
    )
    states_by_parent = zip(*(configurations.parents.values() for _, configurations, _ in members), strict=True)
    parents = {
        key: (states, concat_ints(*(state_indices for _, state_indices in member_states)))
        for (key, (states, _)), member_states in zip(
            first_configurations.parents.items(), states_by_parent, strict=True
        )
    }
    member_ids, literal_indices = np.repeat(np.arange(len(members)), sizes), iter(range(len(literals)))

    def lift_literal(subexpression: SqlExpr) -> SqlExpr | None:
        if get_symbol(subexpression) is not None or (literal := _extract_numeric_literal(subexpression)) is None:
            return None
        index, is_double = next(literal_indices), isinstance(literal, float)
        values, value_indices = np.unique(
            [member_literals[index] for _, _, member_literals in members], return_inverse=True
        )
        parents["number", index] = (
            DiscreteDomain(tuple(values.tolist()), "DOUBLE" if is_double else "INTEGER"),
            value_indices[member_ids],
        )
        column = make_symbol(("number", index))
        return (
            column
            if is_double
            else exp.NullSafeEQ(this=build.rewrite_tree(subexpression.this, lift_literal), expression=column)
        )

    batch_template = FactorTemplate(
        first_template.name, first_template.relation, first_template.location, first_template.declared_states
    )
    weight, normalization, exponent = first_template.get_expressions()
    batch_template.cpd = StochasticCpd(weight, normalization, exponent).rewrite_expressions(lift_literal)
    log_probabilities = cpd_evaluation.compute_log_probabilities(
        database, batch_template, ParentConfigurations(int(sizes.sum()), parents, {})
    )
    return np.split(log_probabilities, compute_offsets(sizes)[1:-1])


def evaluate_batched_cpds(
    database: Database, configurations_by_template: Mapping[FactorTemplate, ParentConfigurations]
) -> dict[FactorTemplate, FloatArray]:
    """Return the log probabilities of the templates whose CPDs can share a statement.

    A batch that raises an error is omitted, so that evaluating its templates individually identifies the invalid one.
    """
    groups: dict[Hashable, list[tuple[FactorTemplate, ParentConfigurations, list[int | float]]]] = defaultdict(list)
    for template, configurations in configurations_by_template.items():
        if not configurations.column_inputs and configurations.size <= _MAX_BATCH_CONFIGURATIONS:
            structural_key, literals = _parameterize_cpd(template, configurations)
            groups[structural_key].append((template, configurations, literals))
    tables: dict[FactorTemplate, FloatArray] = {}
    for group in (candidate_group for candidate_group in groups.values() if candidate_group[1:]):
        for start, end in split_batches(
            concat_ints([configurations.size for _, configurations, _ in group]), _MAX_BATCH_CONFIGURATIONS
        ):
            with suppress(InvalidCpdError, PrmdbError):
                members = group[start:end]
                tables.update(
                    zip((template for template, _, _ in members), _evaluate_batch(database, members), strict=True)
                )
    return tables
