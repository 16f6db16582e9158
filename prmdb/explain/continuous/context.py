"""The context of `explain` on a model with reals: one ground network, which is solved under varying evidence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, IntArray, concat_ints
from prmdb.compiler.pruning import build_template_graph
from prmdb.engines.base import Operation
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.results import NumericSummary, SparseMarginals
from prmdb.engines.settings import EngineSettings
from prmdb.errors import format_list
from prmdb.explain.active_trails import ActiveTrails
from prmdb.explain.context import RECOVERABLE_ERRORS, ExplanationContext, format_error_reason, list_input_targets
from prmdb.explain.observations import RelevantObservations
from prmdb.ground.continuous.conditioning import condition_network
from prmdb.ground.continuous.network import ContinuousNetwork
from prmdb.ir.graph import QueryTarget, TemplateGraph
from prmdb.ir.templates import FactorTemplate
from prmdb.planner.planner import choose_plan, run_plan
from prmdb.planner.problem import TemplateProblem


class Answer(NamedTuple):
    """The target's `marginals` under `posterior`."""

    posterior: ContinuousPosterior
    marginals: SparseMarginals | NumericSummary
    result_label: str


class ContinuousTrails(ActiveTrails):
    """The active trails of a continuous `network`. Its variable ids are the vertices."""

    def __init__(self, graph: TemplateGraph, network: ContinuousNetwork, variable: int) -> None:
        self.network, block = network, network.get_block(variable)
        self.is_unknown = condition_network(network).is_unknown
        super().__init__(graph, network, block.template, variable - block.offset)

    def _get_certain_mask(self, template: FactorTemplate) -> BoolArray:
        variables = self.network.blocks[template].variable_slice
        is_random = self.is_unknown[variables] | ~np.isnan(self.network.observed[variables])
        return ~is_random


class ContinuousObservations(RelevantObservations):
    """The observations that `trails` reach."""

    trails: ContinuousTrails

    def _get_state_labels(self, template: FactorTemplate, rows: IntArray) -> list[str]:
        network = self.trails.network
        block = network.blocks[template]
        return network.format_values(block, network.observed[block.offset + rows]).tolist()


class ContinuousContext:
    """Grounds the query of `context` once, with its `candidates` and with all that a retraction could make relevant.

    Attributes:
        variable: The target's variable.
        candidates: The candidates that are in `network`.
        notes: Messages about those that are not.
    """

    def __init__(self, context: ExplanationContext, candidates: Sequence[QueryTarget]) -> None:
        self.query, self.target, self.settings = context.query, context.target, context.settings
        self.candidates, self.notes = candidates, list[str]()
        try:
            self._ground_graph(build_template_graph(self.query, [self.target, *candidates], use_all_evidence=True))
        except RECOVERABLE_ERRORS as error:
            self._ground_graph(context.graph)
            names = format_list(candidate.text for candidate in candidates)
            self.notes += [f"What {names} would tell is not known. {format_error_reason(error)}."] if candidates else []
            self.candidates = []
        self.variable = int(self.network.get_target_variables(self.target)[0])
        self.block = self.network.get_block(self.variable)
        self.trails = ContinuousTrails(self.graph, self.network, self.variable)

    def _ground_graph(self, graph: TemplateGraph) -> None:
        self.graph = graph._replace(targets=(*graph.targets, *list_input_targets(graph)), use_all_evidence=False)
        self.network = TemplateProblem(self.graph, self.settings).ground_continuous()

    def compute_answer(self, network: ContinuousNetwork, settings: EngineSettings) -> Answer:
        """Return the target's posterior in `network`, which may have less evidence than the query."""
        graph = self.graph._replace(targets=self.graph.targets[:1])
        problem = TemplateProblem(graph, settings, is_checked=True, continuous_network=network)
        chosen = choose_plan(problem, Operation.MARGINALS)
        result = run_plan(chosen)
        marginals = result.get_row_marginals(self.block.template, concat_ints(self.variable - self.block.offset))
        return Answer(chosen.plan.posterior, marginals, result.method)
