"""`infer --draws`: joint worlds from the posterior, as one table for each class."""

from collections.abc import Mapping, Sequence

import numpy as np

from prmdb.arrays import concat_ints
from prmdb.engines.settings import EngineSettings
from prmdb.ir.graph import QueryTarget
from prmdb.planner.problem import TemplateProblem
from prmdb.simulation.cells import decode_cells, list_uncertain_variables
from prmdb.simulation.worlds import WorldModel, WorldSampler
from prmdb.skeleton.classes import ModelClass
from prmdb_sql import build
from prmdb_sql.build import SqlExpr, column
from prmdb_sql.result_tables import ResultTable, build_result_table
from prmdb_sql.row_ids import ROW_ID_COLUMN, join_on_row_id

# The values that are in memory at once. Each batch is stored in temporary tables, which can spill to disk.
_BATCH_VALUES = 2**21


def build_draw_tables(
    problem: TemplateProblem,
    targets_by_class: Mapping[ModelClass, Sequence[QueryTarget]],
    draw_count: int,
    settings: EngineSettings,
) -> list[ResultTable]:
    """Draw `draw_count` worlds of `problem` under `settings`, and return the table of each class with attributes."""
    targets = [target for class_targets in targets_by_class.values() for target in class_targets]
    model, database = WorldModel(problem, settings), problem.graph.skeleton.database
    cells = [model.get_cells(target.template, model.find_rows(target)) for target in targets]
    sampler = WorldSampler(model, concat_ints(*map(list_uncertain_variables, cells)), True)
    indices_by_class, start = {}, 0
    for model_class, class_targets in targets_by_class.items():
        indices_by_class[model_class] = range(start, start := start + len(class_targets))
    rows_by_class = {
        model_class: model.find_rows(targets[indices[0]])
        for model_class, indices in indices_by_class.items()
        if indices
    }
    value_count = sum(len(rows) * (2 + len(indices_by_class[key])) for key, rows in rows_by_class.items())
    batch_size = max(_BATCH_VALUES // max(value_count, 1), 1)
    batches: dict[ModelClass, list[SqlExpr]] = {model_class: [] for model_class in rows_by_class}
    for first_draw in range(0, draw_count, batch_size):
        settings.progress("drawing worlds", first_draw / draw_count)
        draws = np.arange(first_draw, min(first_draw + batch_size, draw_count)) + 1
        worlds = sampler.draw_worlds(len(draws))
        values = [target_cells.get_codes(sampler.variables, worlds) for target_cells in cells]
        for model_class, rows in rows_by_class.items():
            arrays = {"draw": draws.repeat(len(rows)), ROW_ID_COLUMN: np.tile(rows, len(draws))}
            arrays |= {f"v{index}": values[index].ravel() for index in indices_by_class[model_class]}
            with database.load_arrays(arrays) as batch:
                table = database.materialize_query(build.select({}, batch, star=True))
            batches[model_class].append(build.select({}, table, star=True))

    def build_table(model_class: ModelClass) -> ResultTable:
        relation, row_table = model_class.relation, model.get_row_table(targets_by_class[model_class][0].template)
        keys = [(name, key, relation.columns[name]) for name, key in zip(relation.key, row_table.keys, strict=True)]
        values = [
            (targets[index].text, decode_cells(cells[index], column(f"v{index}")))
            for index in indices_by_class[model_class]
        ]
        joins = [join_on_row_id(build.union_all(batches[model_class]), "draws")]
        return build_result_table(
            f"{model_class.name}_draws",
            keys,
            values,
            row_table.table,
            joins,
            leading=[("draw", column("draw"))],
        )._replace(method="approximate" if sampler.is_approximate else "sampled")

    return list(map(build_table, rows_by_class))
