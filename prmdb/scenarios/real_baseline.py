"""The baseline of a what-if run on a model with reals, and the plans for the parts of its graphs."""

from typing import Any

from prmdb.arrays import IntArray
from prmdb.engines.base import Operation
from prmdb.engines.continuous.plan import ContinuousPlan
from prmdb.engines.gibbs.engine import GibbsPlan
from prmdb.engines.settings import EngineSettings
from prmdb.ground.continuous.network import ContinuousNetwork
from prmdb.ground.grounder import Grounding
from prmdb.ir.graph import QueryTarget, TemplateGraph
from prmdb.ir.partition import split_discrete_part
from prmdb.ir.templates import FactorTemplate
from prmdb.planner.planner import ChosenPlan, choose_plan, get_discrete_settings
from prmdb.planner.problem import TemplateProblem, build_target_problem, ground_within_limits
from prmdb.scenarios.baseline import WhatIfBaseline
from prmdb.scenarios.evidence import build_key_filter
from prmdb.scenarios.table import EVIDENCE, get_subject_template


class GroundParts:
    """The ground networks of the checked `graph`: of its part with reals, and of a discrete part that needs none.

    Args:
        network: The ground network of the whole graph, if the caller has it.
    """

    def __init__(
        self, graph: TemplateGraph, settings: EngineSettings, network: ContinuousNetwork | None = None
    ) -> None:
        self.graphs = (graph.has_reals and not network and split_discrete_part(graph)) or (graph,)
        self.networks: list[Grounding | ContinuousNetwork] = [
            network or ground_reals(part, settings) if part.has_reals else ground_within_limits(part, settings)
            for part in self.graphs
        ]

    def find_part(self, template: FactorTemplate) -> int:
        """Return the index of the part that has the targets of `template`."""
        return int(all(target.template != template for target in self.graphs[0].targets))

    def get_network(self, template: FactorTemplate) -> Grounding | ContinuousNetwork:
        return self.networks[self.find_part(template)]

    def choose_plans(
        self, settings: EngineSettings, targets: list[QueryTarget], use_all_evidence: bool = False
    ) -> list[ChosenPlan]:
        """Return the plan of each part for its share of `targets`, which must be among those of the graph."""
        plans = []
        for index, (graph, network) in enumerate(zip(self.graphs, self.networks, strict=True)):
            own_targets = tuple(target for target in targets if self.find_part(target.template) == index)
            graph = graph._replace(targets=own_targets, use_all_evidence=use_all_evidence)
            if isinstance(network, ContinuousNetwork):
                problem: Any = TemplateProblem(graph, settings, is_checked=True, continuous_network=network)
            else:
                problem = build_target_problem(graph, network, get_discrete_settings(settings))
            plans.append(choose_plan(problem, Operation.MARGINALS))
        return plans


def ground_reals(graph: TemplateGraph, settings: EngineSettings) -> ContinuousNetwork:
    return TemplateProblem(graph, settings, is_checked=True).ground_continuous()


def is_sampled_plan(chosen: ChosenPlan) -> bool:
    plan = chosen.plan
    return bool(plan.sampled_rules) if isinstance(plan, ContinuousPlan) else isinstance(plan, GibbsPlan)


class RealBaseline(WhatIfBaseline):
    """The baseline of a model with reals. It has `parts` in place of one `grounding`."""

    def list_evidence_targets(self) -> list[QueryTarget]:
        """Return a target for the rows of each attribute that evidence lines name."""
        return [
            QueryTarget("", template, build_key_filter(template.relation, lines))
            for subject, lines in self.scenarios.list_subjects(EVIDENCE)
            for template in [get_subject_template(self.query, subject)]
        ]

    def ground_graph(self) -> None:
        self.parts = GroundParts(self.graph, self.request.settings)

    def get_network(self, template: FactorTemplate) -> Grounding | ContinuousNetwork:
        return self.parts.get_network(template)

    def count_result_rows(self, template: FactorTemplate, rows: IntArray) -> int:
        if isinstance(network := self.get_network(template), ContinuousNetwork):
            return len(rows) * max(len(network.blocks[template].state_values), 1)
        return int(network.variable_blocks[template].sizes[rows].sum())
