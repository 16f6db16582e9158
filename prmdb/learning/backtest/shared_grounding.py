"""One ground network for all the folds of a discrete backtest, in which a fold only retracts observations."""

from prmdb.ground.grounder import Grounding
from prmdb.ir.graph import TemplateGraph
from prmdb.ir.templates import FactorTemplate
from prmdb.learning.backtest.holdout_mask import HoldoutMask
from prmdb.learning.parameters.inlining import inline_values
from prmdb.learning.parameters.problem import LearningProblem
from prmdb.learning.parameters.tables import CptLayouts
from prmdb.model.spec import ModelSpec


class SharedGrounding:
    """The `grounding` of `graph` with all the evidence, and the `cpt_layouts` of its tables."""

    def __init__(self, graph: TemplateGraph, grounding: Grounding, cpt_layouts: CptLayouts) -> None:
        self._graph, self._grounding, self._cpt_layouts = graph, grounding, cpt_layouts
        self._retractable = _find_retractable_templates(graph, grounding)

    def build_learning_problem(self, model: ModelSpec, mask: HoldoutMask) -> LearningProblem | None:
        """Return the problem of fitting `model` under `mask`, or None if `mask` changes more than the observations."""
        if mask.intervened or not (mask.hidden and mask.hidden.keys() <= self._retractable):
            return None
        network, blocks = self._grounding.network, dict(self._grounding.variable_blocks)
        network = network._replace(observed=network.observed.copy())
        for template, is_hidden in mask.hidden.items():
            blocks[template] = block = blocks[template]._replace(observed=blocks[template].observed.copy())
            block.observed[:-1][is_hidden] = network.observed[block.variables[:-1][is_hidden]] = -1
            # An attribute that loses all its observations may become barren, and is then no part of the fit.
            if (block.observed < 0).all():
                return None
        grounding = self._grounding._replace(network=network, variable_blocks=blocks)
        return LearningProblem(model, self._graph, grounding, self._cpt_layouts)


def _find_retractable_templates(graph: TemplateGraph, grounding: Grounding) -> set[FactorTemplate]:
    """Return the templates whose observations determine no variable, edge or table of `grounding`.

    A deterministic CPD is grounded for only the observed state of a parent. Frequency factors, contradictions and the
    CPD errors that an open-world model defers depend on the evidence too.
    """
    has_frequencies = any(template.frequency for template in graph.templates)
    if has_frequencies or len(grounding.network.contradictions) or graph.skeleton.is_open_world():
        return set()
    if inline_values(graph.templates):
        return set()
    restricted = {
        parent
        for template in graph.templates
        if not template.is_stochastic
        for parent in template.get_parent_templates()
    }
    return {
        template
        for template in graph.templates
        if template.is_stochastic and not (template.must_be_observed or template.row_filter)
    } - (restricted | graph.fully_observed)
