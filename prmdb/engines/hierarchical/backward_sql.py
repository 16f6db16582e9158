"""SQL generation for the backward pass of one stage of a hierarchical plan, which gives the marginals."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from prmdb.engines.hierarchical.plan import FactorScope, Message
from prmdb.engines.hierarchical.stage_sql import StageSqlBuilder, build_columns, build_message_join
from prmdb.ir.templates import FactorTemplate, ParentRef
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.logspace import CellValue, ProjectionBuilder, to_expression


class BackwardPass(NamedTuple):
    """The rows of a stage's backward pass, and their cells.

    `results` maps each template to its marginal, and each incoming message to the joint distribution of its variables,
    which its senders need.
    """

    rows: SqlExpr
    results: dict[object, list[CellValue]]


def build_backward_pass(
    builder: StageSqlBuilder,
    forward_table: SqlExpr,
    backward_queries: Mapping[Message, SqlExpr],
    key_names: Sequence[str] = (),
) -> BackwardPass:
    """Build the backward pass over `forward_table`. Its columns `key_names` and the inputs are kept."""
    projection, joins, backward_columns = ProjectionBuilder("b"), [], {}
    joints: dict[FactorScope, list[CellValue]] = {factor: [1.0] for factor in builder.stage.constants}
    for index, outgoing in enumerate(builder.stage.outgoing_messages):
        joins.append(build_message_join(backward_queries[outgoing], f"d{index}", builder.source_keys[outgoing]))
        cell_count = builder.count_cells(outgoing.received) * (2 if outgoing.aggregate else 1)
        for cell in range(cell_count):
            # If the foreign key is NULL, the first cell represents the absent variables.
            default = float(cell == (cell_count // 2 if outgoing.aggregate else 0))
            backward_columns[f"d{index}_{cell}"] = build.call(
                "coalesce", build.column(f"m{cell}", f"d{index}"), to_expression(default)
            )
        joints[outgoing.sent] = [build.column(f"d{index}_{cell}") for cell in range(cell_count)]

    results: dict[object, list[CellValue]] = {}
    for elimination in reversed(builder.stage.eliminations):
        template, neighbor_joint = elimination.template, joints[elimination.message]
        if template in builder.wide_buckets:
            results[template] = builder.wide_buckets[template].build_marginal(projection, neighbor_joint)
            continue
        if aggregate := builder.find_aggregate(elimination):
            columns = _build_term_joint(builder, projection, template, aggregate, neighbor_joint)
        else:
            pairs = zip(builder.conditionals[template], neighbor_joint, strict=True)
            columns = [
                [projection.multiply_cells(probability, weight) for probability in conditional]
                for conditional, weight in pairs
            ]
        by_state = list(zip(*columns, strict=True))
        results[template] = [projection.add_cells(cells) for cells in by_state]
        joint, scope = (
            [cell for cells in by_state for cell in cells],
            (ParentRef((), template), *elimination.message.variables),
        )
        for factor in (
            input_factor for input_factor in elimination.inputs if input_factor not in builder.stage.factors.values()
        ):
            parts: list[list[CellValue]] = [[] for _ in range(builder.count_cells(factor))]
            for cell_index, cell in zip(builder.map_cell_indices(scope, factor), joint, strict=True):
                parts[cell_index].append(cell)
            joints[factor] = [projection.add_cells(cells) for cells in parts]
    for incoming in builder.stage.incoming_messages:
        results[incoming] = _build_backward_message(builder, projection, incoming, joints[incoming.received])
    source = build.select(backward_columns, forward_table, star=True, joins=joins) if joins else forward_table
    kept_names = [*key_names, *builder.input_expressions]
    names = [
        *kept_names,
        *(cell.name for cells in results.values() for cell in cells if not isinstance(cell, float)),
    ]
    outputs = build_columns(names) or {"one": build.literal(1)}
    source_names = [*kept_names, *builder.forward_cells, *backward_columns]
    source_names += [name for bucket in builder.wide_buckets.values() for name in bucket.column_names]
    return BackwardPass(projection.build_select(outputs, source, source_names), results)


def _build_backward_message(
    builder: StageSqlBuilder, projection: ProjectionBuilder, message: Message, joint: list[CellValue]
) -> list[CellValue]:
    """Return the cells that the backward pass returns to the senders of `message`.

    These are `joint` itself, except for an aggregate: its joint by level, followed by the same divided by the
    probability that any term reaches the level.
    """
    if message.aggregate is None:
        return joint
    context_count, values = builder.count_cells(message.sent), builder.factors.domains[message.aggregate].values
    by_level = [
        joint[values.index(value) * context_count :][:context_count] for value in builder.get_levels(message.aggregate)
    ]
    ratios = [
        projection.add_formula(
            "CASE WHEN $chance > 0 THEN $weight / $chance ELSE 0 END", weight=weight, chance=reach_probability
        )
        for weights, reach_probabilities in zip(
            by_level[1:], builder.reach_probabilities[message.aggregate][1:], strict=True
        )
        for weight, reach_probability in zip(weights, reach_probabilities, strict=True)
    ]
    return [*(cell for weights in by_level for cell in weights), *[0.0] * context_count, *ratios]


def _build_term_joint(
    builder: StageSqlBuilder,
    projection: ProjectionBuilder,
    term: FactorTemplate,
    aggregate: FactorTemplate,
    backward_cells: list[CellValue],
) -> list[list[CellValue]]:
    """Return the joint posterior of `term` and its neighbors, as one list of states per neighbor configuration.

    Levels are processed from the highest. The term takes a level with its own conditional probability, which is
    increased where the aggregate takes that level.
    """
    levels, context_count = builder.get_levels(aggregate), len(builder.reach_probabilities[term])
    weights, ratios = backward_cells[: len(backward_cells) // 2], backward_cells[len(backward_cells) // 2 :]
    columns = []
    for context, reach_probabilities in enumerate(builder.reach_probabilities[term]):
        # A term with no owner starts with all of the mass.
        remaining_mass, by_value = ratios[context], {}
        for level in reversed(range(1, len(levels))):
            index = level * context_count + context
            by_value[levels[level]] = level_mass = projection.multiply_cells(
                reach_probabilities[level - 1], projection.add_cells([remaining_mass, ratios[index]])
            )
            remaining_mass = projection.add_formula(
                "greatest($a + $b - $c, 0)", a=remaining_mass, b=weights[index], c=level_mass
            )
        by_value[levels[0]] = projection.add_cells([remaining_mass, weights[context]])
        columns.append([by_value[value] for value in builder.factors.domains[term].values])
    return columns
