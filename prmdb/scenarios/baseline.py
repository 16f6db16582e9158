"""The baseline of a what-if run: the query grounded without scenarios, and each scenario's requested instances."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from prmdb.arrays import IntArray, concat_ints
from prmdb.compiler.grouping import Grouping
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.results import fetch_target_keys
from prmdb.engines.settings import EngineSettings
from prmdb.errors import RefusedError
from prmdb.ground.grounder import Grounding
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import FactorTemplate
from prmdb.model.quoting import quote_name
from prmdb.model.spec import ModelSpec
from prmdb.options import QueryModifiers
from prmdb.planner.problem import check_data, ground_within_limits
from prmdb.scenarios.evidence import build_key_filter, fetch_line_rows, list_evidence_targets
from prmdb.scenarios.results import ScenarioResults
from prmdb.scenarios.table import ASKED, ScenarioTable, find_defining_classes
from prmdb.skeleton.rows import Relation
from prmdb.source.open_source import Source
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import format_option, quote_option
from prmdb_sql.row_ids import ROW_ID_COLUMN
lazy from prmdb.ground.continuous.network import ContinuousNetwork

BYTES_PER_RESULT_ROW = 300
# Given a relation and `ask` lines, returns the predicate that selects the requested rows.
BuildRowFilter = Callable[[Relation, SqlExpr], SqlExpr]


class WhatIfRequest(NamedTuple):
    """The inputs that all scenarios share. `targets` are the expressions that are evaluated in every scenario."""

    source: Source
    model: ModelSpec
    modifiers: QueryModifiers
    targets: tuple[str, ...]
    settings: EngineSettings
    grouping: Grouping

    def compile_targets(
        self, query: CompiledQuery, scenarios: ScenarioTable, build_row_filter: BuildRowFilter
    ) -> list[QueryTarget]:
        """Compile the common targets, followed by one target for each attribute that has `ask` lines."""
        targets = [query.compile_target(text, groups=self.grouping.get_groups(query, text)) for text in self.targets]
        for subject, lines in scenarios.list_subjects(ASKED):
            model_class, text = query.skeleton.classes.get(subject.class_name), subject.chain
            if model_class and not text:
                name = find_defining_classes(model_class, subject.name)[0].variable_names[subject.name]
                text = f"{quote_name(model_class.name)}.{quote_name(name)}"
            row_filters = [build_row_filter(subject.get_relation(query.skeleton), lines)]
            row_filters += [model_class.build_membership()] if model_class else []
            targets.append(query.compile_target(text)._replace(row_filter=build.all_of(row_filters)))
        return targets


class WhatIfBaseline:
    """The grounded query without scenarios, for the targets and every attribute whose evidence they change."""

    def __init__(
        self,
        request: WhatIfRequest,
        query: CompiledQuery,
        scenarios: ScenarioTable,
        results: ScenarioResults,
        run_data_checks: bool = False,
    ) -> None:
        self.request, self.query, self.scenarios, self.results = request, query, scenarios, results
        targets = request.compile_targets(query, scenarios, build_key_filter)
        self.graph = build_template_graph(query, [*targets, *self.list_evidence_targets()], use_all_evidence=False)
        if run_data_checks:
            check_data(self.graph)
        self.ground_graph()
        # Each target, its row indices, and the code of each row's variable name.
        self.target_instances: list[tuple[QueryTarget, IntArray, IntArray]] = []
        for target in targets:
            rows, keys = fetch_target_keys(self.get_network(target.template), target)
            self.target_instances.append((target, rows, results.encode_instances(target, keys)))
        self._ask_rows = [
            fetch_line_rows(self.get_network(target.template).row_tables[subject.get_relation(query.skeleton)], lines)
            for target, (subject, lines) in zip(
                targets[len(request.targets) :], scenarios.list_subjects(ASKED), strict=True
            )
        ]

    def list_evidence_targets(self) -> list[QueryTarget]:
        return list_evidence_targets(self.query, self.scenarios)

    def ground_graph(self) -> None:
        self.grounding = ground_within_limits(self.graph, self.request.settings)

    def get_network(self, template: FactorTemplate) -> Grounding | ContinuousNetwork:
        """Return the ground network that has the targets of `template`."""
        return self.grounding

    def count_result_rows(self, template: FactorTemplate, rows: IntArray) -> int:
        return int(self.grounding.variable_blocks[template].sizes[rows].sum())

    def check_result_size(self) -> None:
        """Raise `RefusedError` if the result would exceed the memory limit.

        Every scenario has a row for each state of each common target, however few of them it changes.
        """
        common_instances = self.target_instances[: len(self.request.targets)]
        rows_per_scenario = sum(self.count_result_rows(target.template, rows) for target, rows, _ in common_instances)
        if (
            row_count := rows_per_scenario * len(self.scenarios.names)
        ) * BYTES_PER_RESULT_ROW > self.request.settings.available_bytes:
            problem = (
                f"the result would have {row_count:,} rows, which need about "
                f"{row_count * BYTES_PER_RESULT_ROW / 1e6:,.0f} MB"
            )
            fix = (
                f"give each scenario its own targets with `ask` lines, target an aggregate with "
                f"{quote_option('summary')}, or raise {format_option('memory_limit')}"
            )
            raise RefusedError("whatif", problem, fix)

    def iter_requested_instances(
        self, scenario_ids: IntArray
    ) -> Iterator[tuple[QueryTarget, IntArray, IntArray, IntArray]]:
        """Yield each target with the scenario id, row index and name code of every requested instance."""
        common_count = len(self.request.targets)
        for target, rows, name_codes in self.target_instances[:common_count]:
            yield (
                target,
                np.repeat(scenario_ids, len(rows)),
                np.tile(rows, len(scenario_ids)),
                np.tile(name_codes, len(scenario_ids)),
            )
        for (target, rows, name_codes), ask_rows in zip(
            self.target_instances[common_count:], self._ask_rows, strict=True
        ):
            is_requested = np.isin(ask_rows["scenario"], scenario_ids) & np.isin(ask_rows[ROW_ID_COLUMN], rows)
            yield (
                target,
                ask_rows["scenario"][is_requested],
                ask_rows[ROW_ID_COLUMN][is_requested],
                name_codes[np.searchsorted(rows, ask_rows[ROW_ID_COLUMN][is_requested])],
            )

    def list_requested_variables(self, scenario_ids: IntArray) -> tuple[IntArray, IntArray]:
        """Return the scenario id and the variable of each unobserved instance that `scenario_ids` request."""
        pairs = [
            (target_scenario_ids, self.grounding.variable_blocks[target.template].variables[rows])
            for target, target_scenario_ids, rows, _ in self.iter_requested_instances(scenario_ids)
        ]
        pair_scenario_ids, variables = (concat_ints(*arrays) for arrays in zip(*pairs, strict=True))
        is_unobserved = np.append(self.grounding.network.observed, 0)[variables] < 0
        return pair_scenario_ids[is_unobserved], variables[is_unobserved]
