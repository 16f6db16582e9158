"""Invalid CPD entries. In an open-world model the error is deferred, since their parent states may be unreachable."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prmdb.arrays import IntArray, compute_offsets
from prmdb.errors import PrmdbError
from prmdb.ground.network import VariableBlock
from prmdb.ground.row_tables import RowTables, format_variable_name
from prmdb.ground.tables import CptLayout
from prmdb.ir.cpd_evaluation import InvalidCpdError, ParentConfigurations
from prmdb.ir.domains import format_state
from prmdb.ir.templates import FactorTemplate
from prmdb.skeleton.rows import ColumnRef


class DeferredCpdError(NamedTuple):
    """An `InvalidCpdError`, with the context needed to test its reachability and to report its row and parent
    states.
    """

    row_tables: RowTables
    template: FactorTemplate
    rows: IntArray
    parents: Sequence[VariableBlock]
    layout: CptLayout
    configurations: ParentConfigurations
    cause: InvalidCpdError

    def build_error(self, configuration_index: int | None = None, row_index: int | None = None) -> PrmdbError:
        """Build the user-facing error, naming the row and the parent and column values of an invalid entry.

        Args:
            configuration_index: The invalid parent configuration. Defaults to the first one.
            row_index: An index into `rows`. Defaults to the representative row of the configuration's table.
        """
        template, configurations, layout = self.template, self.configurations, self.layout
        configuration_index = (
            int(self.cause.is_invalid.argmax()) if configuration_index is None else configuration_index
        )
        row = self.rows[
            layout.representative_rows[np.searchsorted(compute_offsets(layout.sizes), configuration_index, "right") - 1]
            if row_index is None
            else row_index
        ]
        column_refs = [column_ref for column_ref in configurations.column_inputs if isinstance(column_ref, ColumnRef)]
        texts = self.row_tables[template.relation].fetch_texts(
            row, [configurations.column_inputs[column_ref] for column_ref in column_refs]
        )
        values = [
            (column_ref.chain, column_ref.column, text or "NULL")
            for column_ref, text in zip(column_refs, texts, strict=True)
        ]
        for parent, (states, state_indices) in configurations.parents.items():
            values.append(
                (
                    parent.chain,
                    parent.template.name,
                    format_state((*states.values, None)[state_indices[configuration_index]]),
                )
            )
        assignments = [f"{'.'.join([*map(str, join_path), name])} = {text}" for join_path, name, text in values]
        problem, fix = self.cause.describe_error(configuration_index)
        problem += f" for {format_variable_name(self.row_tables, template, row)}" + (
            f" when {', '.join(assignments)}" if assignments else ""
        )
        return template.error_type(template.location, problem, fix)
