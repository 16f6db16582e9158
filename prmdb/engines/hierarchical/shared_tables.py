"""SQL for a CPT that is the same on every row, and that a live view evaluates once on each read."""

import math
from collections.abc import Mapping
from typing import Any

from prmdb.ir.cpd_evaluation import substitute_symbols
from prmdb.ir.domains import build_state_lookup
from prmdb.ir.templates import (
    MUST_SUM_TO_ONE,
    NEGATIVE_WEIGHT_TOLERANCE,
    SUM_TOLERANCE,
    UNNORMALIZED,
    DiscreteDomain,
    FactorTemplate,
)
from prmdb_sql import build, logspace
from prmdb_sql.build import SqlExpr, column, literal

IS_VALID_DISTRIBUTION_SQL = (
    "isfinite($total) AND ($scaling <> $unit OR abs(exp($total) - 1) <= $slack) AND $scaling IS NOT NULL"
)

_CELLS_SQL = "SELECT cell, cell % $configuration_count AS configuration FROM range($cell_count) AS r(cell)"
_LOG_PROBABILITIES_SQL = """
    SELECT CASE WHEN bool_and(coalesce($is_valid AND weight >= $floor AND isfinite(weight), false))
        THEN list(log_weight - CASE WHEN scaling = $unnormalized THEN 0 ELSE log_total END ORDER BY cell) END
    FROM (
        SELECT *, peak + ln(sum(exp(log_weight - peak)) OVER (PARTITION BY configuration)) AS log_total
        FROM (SELECT *, max(log_weight) OVER (PARTITION BY configuration) AS peak FROM $log_weights) AS peaks
    ) AS totals"""


def build_shared_table(template: FactorTemplate, domains: Mapping[Any, DiscreteDomain]) -> SqlExpr:
    """Build an uncorrelated subquery of the list of the log probabilities of `template`, or NULL if they are invalid.

    Args:
        domains: The domain of the child state's symbol, then that of each parent. The last varies fastest in the list.
    """
    sizes = [len(domain.values) for domain in domains.values()]
    substitutions = {
        symbol: build_state_lookup(
            domain,
            build.template(
                "(cells.cell // $stride) % $size",
                stride=literal(math.prod(sizes[axis + 1 :])),
                size=literal(sizes[axis]),
            ),
        )
        for axis, (symbol, domain) in enumerate(domains.items())
    }
    cells = build.template(
        _CELLS_SQL, configuration_count=literal(math.prod(sizes[1:])), cell_count=literal(math.prod(sizes))
    )
    weight, scaling, exponent = (substitute_symbols(part, substitutions) for part in template.get_expressions())
    columns: dict[str, SqlExpr] = {name: column(name, "cells") for name in ("cell", "configuration")}
    columns |= {"weight": build.cast(weight, "DOUBLE"), "scaling": scaling, "exponent": build.cast(exponent, "DOUBLE")}
    log_weight = build.sum_of([logspace.build_log(column("weight")), column("exponent")])
    is_valid = build.template(
        IS_VALID_DISTRIBUTION_SQL,
        total=column("log_total", "totals"),
        scaling=column("scaling", "totals"),
        unit=literal(MUST_SUM_TO_ONE),
        slack=literal(SUM_TOLERANCE),
    )
    query = build.template(
        _LOG_PROBABILITIES_SQL,
        log_weights=build.select({"log_weight": log_weight}, build.select(columns, cells, "cells"), star=True),
        is_valid=is_valid,
        floor=literal(-NEGATIVE_WEIGHT_TOLERANCE),
        unnormalized=literal(UNNORMALIZED),
    )
    return build.scalar_subquery(query)
