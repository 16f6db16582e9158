"""The statements with which the SQL executor sums out the variables of a ground network, for `explain --plan`."""

from collections.abc import Iterator

import numpy as np

from prmdb.engines.elimination.ordering import EliminationOrder
from prmdb.engines.elimination.plan import build_elimination_plan
from prmdb.engines.elimination.sql import long_statements, wide_statements
from prmdb.engines.elimination.sql.layout import MAX_SQL_STEP_CELLS, StepLayout, lay_out_steps
from prmdb.errors import format_list
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.grounder import Grounding

_MAX_PRINTED_STEPS = 8


def format_elimination_statements(
    grounding: Grounding, order: EliminationOrder, factor_graph: FactorGraph
) -> Iterator[str]:
    """Yield the forward statements of the first steps, with names in place of those of their temporary tables."""
    network = grounding.network
    layouts = lay_out_steps(build_elimination_plan(order, factor_graph, MAX_SQL_STEP_CELLS))
    for number, layout in enumerate(layouts[:_MAX_PRINTED_STEPS], 1):
        template_ids = np.unique(network.template_ids[factor_graph.sources[layout.step.variables[0]]])
        names = format_list(" ".join(str(network.templates[template_id]).split()) for template_id in template_ids)
        shape = " × ".join(map(str, layout.step.shape))
        yield (
            f"-- step {number}: sum out {layout.bucket_count:,} of {names}, "
            f"with a {'column' if layout.is_wide else 'row'} for each of {shape} cells"
        )
        if layout.message_inputs:
            yield f"-- It reads the messages of step {format_list(sender + 1 for sender in layout.message_inputs)}."
        yield from (f"{statement};" for statement in _format_step(layout))
    if len(layouts) > _MAX_PRINTED_STEPS:
        yield f"-- {len(layouts) - _MAX_PRINTED_STEPS:,} more steps follow."
    yield "-- A backward pass through the same steps gives the marginals."


def _format_step(layout: StepLayout) -> Iterator[str]:
    shape, is_substitution = layout.step.shape, bool(layout.step.substitution)
    if layout.is_wide:
        factors, routes = "factors" * bool(len(layout.factor_inputs)), "routes" * bool(layout.message_inputs)
        yield wide_statements.format_forward_statement(shape[0], layout.message_size, factors, routes, "messages")
    else:
        yield long_statements.format_product_statement(shape, is_substitution, "buckets", "routes", "cells")
        yield long_statements.format_total_statement(is_substitution, "products")
