"""Fixed-point iteration for the domains of deterministic attributes that depend on themselves through a slot chain."""

from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from prmdb.arrays import IntArray
from prmdb.errors import PrmdbError, RefusedError, format_list
from prmdb.ground.network import VariableBlock, make_variable_block
from prmdb.ir.domains import format_state, make_domain
from prmdb.ir.state_fetching import sort_texts
from prmdb.ir.templates import UNKNOWN_DOMAIN, DiscreteDomain, FactorTemplate
from prmdb_sql.database import Database

DomainsByTemplate = dict[FactorTemplate, VariableBlock]

_MAX_SHARED_ITERATIONS, _MAX_SHARED_STATES, MAX_RECURSION_DEPTH = 12, 64, 500


def find_recursive_domains(
    database: Database,
    rows: Mapping[FactorTemplate, IntArray],
    row_counts: Mapping[FactorTemplate, int],
    propagate_domains: Callable[[DomainsByTemplate], DomainsByTemplate],
) -> DomainsByTemplate:
    """Iterate `propagate_domains`, which computes each row's domain from its parents' domains, to a fixed point.

    One shared domain for all rows is tried first, since it converges in a few iterations regardless of chain length. A
    depth or a running total has no such domain. Each row then gets its own, at one iteration per level.

    Raises:
        RefusedError: If the domains still change after `MAX_RECURSION_DEPTH` iterations.
    """

    def build_shared_domains(states: Mapping[FactorTemplate, DiscreteDomain]) -> DomainsByTemplate:
        sizes = {template: len(template_states.values) for template, template_states in states.items()}
        return {
            template: make_variable_block(
                template_states,
                np.arange(sizes[template]),
                row_counts[template],
                rows[template],
                0,
                sizes[template],
                -1,
            )
            for template, template_states in states.items()
        }

    with suppress(PrmdbError):
        states = {
            template: make_domain(template.declared_states) if template.declared_states else UNKNOWN_DOMAIN
            for template in rows
        }
        for _ in range(_MAX_SHARED_ITERATIONS):
            extended_states = {
                template: _merge_domains(database, template, states[template], block.states)
                for template, block in propagate_domains(build_shared_domains(states)).items()
            }
            if extended_states == states:
                return build_shared_domains(states)
            if any(
                len(template_states.values) > max(_MAX_SHARED_STATES, len(template.declared_states or ()) + 1)
                for template, template_states in extended_states.items()
            ):
                break
            states = extended_states

    domains = build_shared_domains(dict.fromkeys(rows, UNKNOWN_DOMAIN))
    for _ in range(MAX_RECURSION_DEPTH):
        previous_domains, domains = domains, propagate_domains(domains)
        if all(_have_equal_domains(previous_domains[template], domains[template]) for template in rows):
            return domains
    problem = f"{format_list(rows)} depends on itself recursively along more than {MAX_RECURSION_DEPTH} links"
    raise RefusedError(
        next(iter(rows)).location, problem, "declare `states`, and keep the value within them by least()"
    )


def _merge_domains(
    database: Database, template: FactorTemplate, current: DiscreteDomain, new: DiscreteDomain
) -> DiscreteDomain:
    """Return the sorted union of the `current` and `new` domains, with NULL last."""
    if current is UNKNOWN_DOMAIN:
        # Drop the NULLs that came from parents whose domains were still unknown.
        return new._replace(values=tuple(value for value in new.values if value is not None) or (None,))
    by_label = {format_state(value): value for value in (*new.values, *current.values)}
    non_null_values = [value for value in by_label.values() if value is not None]
    if all(isinstance(value, str) for value in non_null_values):
        ordered = sort_texts(database, non_null_values, new.sql_type, template.state_order)
    else:
        ordered = sorted(non_null_values, key=template.state_order.index if template.state_order else None)
    return DiscreteDomain((*ordered, *([None] if len(non_null_values) < len(by_label) else [])), new.sql_type)


def _have_equal_domains(first: VariableBlock, second: VariableBlock) -> bool:
    field_names = ("domains", "starts", "sizes")
    return first.states.values == second.states.values and all(
        np.array_equal(getattr(first, name), getattr(second, name)) for name in field_names
    )
