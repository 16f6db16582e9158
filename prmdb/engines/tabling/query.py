"""Answers a query about instances from `--new` by tabled evaluation, with bounds from its polynomial equations."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from prmdb.compiler.model import CompiledModel
from prmdb.compiler.resolver import ResolvedName
from prmdb.engines.base import Unsupported
from prmdb.engines.results import SparseMarginals
from prmdb.engines.settings import EngineSettings
from prmdb.engines.tabling.chart import Chart, EvaluationTimeout, Request, Truncation
from prmdb.engines.tabling.members import Instance, MemberEvaluator
from prmdb.engines.tabling.polynomials import SolutionBounds, bound_probabilities
from prmdb.engines.tabling.rule_compiler import RuleCompiler
from prmdb.engines.tabling.rules import Rule
from prmdb.errors import ImpossibleEvidenceError, QuestionError, RefusedError, ToleranceError
from prmdb.ir.domains import describe_invalid_state, infer_values_type, parse_state
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import DeterministicCpd, DiscreteDomain, get_declared_states
from prmdb.model import spec
from prmdb.model.edits import parse_assignment, parse_likelihood
from prmdb.model.expressions import parse_expression
from prmdb.options import QueryModifiers
from prmdb.skeleton.classes import SlotDefinition
from prmdb_sql.option_names import format_option, quote_option

_INITIAL_DEPTH, MAX_TABLED_DEPTH = 32, 100_000
# The least weight of a world in the first round, relative to the tolerance; and its factor in each further round.
_WEIGHT_FACTOR = 1e-3
# An upper bound below this is only the allowance for underflow.
_NEGLIGIBLE = 1e-200
# Less probable evidence is too near that allowance for the precision of a double.
_MIN_EVIDENCE_PROBABILITY = 1e-250


class TabledPosterior(NamedTuple):
    """The `marginals` of `target`. `method` is "exact" or "bounded"."""

    target: QueryTarget
    marginals: SparseMarginals
    method: str


class TabledQuery(NamedTuple):
    """The `posteriors` of a query, with the number of equations and the depth limit of the chart that gave them."""

    posteriors: list[TabledPosterior]
    equation_count: int
    max_depth: int

    def format_lines(self) -> Iterator[str]:
        yield f"Plan: {self.posteriors[0].method}, by tabled evaluation of generic instances, in memory"
        yield f"  solve {self.equation_count:,} polynomial equations; the depth limit is {self.max_depth:,}"


def solve_tabled(
    compiled_model: CompiledModel,
    texts: Sequence[str],
    modifiers: QueryModifiers,
    settings: EngineSettings,
    require_exact: bool,
) -> TabledQuery:
    """Return the posterior of each distinct one of `texts`. The truncation is relaxed until it meets the tolerance.

    Raises:
        Unsupported: The query reads something other than attributes and single-valued references of generic instances.
        ToleranceError: The bounds did not converge.
    """
    instances = compiled_model.compiler.instances.named_instances.values()
    if compiled_model.forget or any(
        instance.column_overrides or instance.reference_overrides for instance in instances
    ):
        raise Unsupported("the query changes rows, columns or references")
    if definition := _find_evidence_link(compiled_model):
        raise Unsupported(f"{definition.slot.name} may carry evidence from outside the query")
    rules = RuleCompiler(compiled_model)
    queried = [parse_expression(text, f"query {text}", QuestionError) for text in dict.fromkeys(texts)]
    given = [parse_expression(text, format_option("given", text), QuestionError) for text in modifiers.given]
    likelihoods = [parse_likelihood(text, format_option("likelihood", text)) for text in modifiers.likelihood]
    assignments = [parse_assignment(text, format_option("do", text)) for text in compiled_model.do]
    expressions = [*queried, *given, *(expression for expression, _ in (*likelihoods, *assignments))]
    evaluator, root = MemberEvaluator(rules, expressions), Instance(None)
    for expression, state in assignments:
        _apply_intervention(evaluator, root, expression, state)
    targets = [rules.compile_expression(expression, None) for expression in queried]
    evidence = [rules.compile_expression(expression, None) for expression in given]
    evidence += [rules.compile_likelihood(*likelihood) for likelihood in likelihoods]

    chain_length = max((len(chain) for expression in expressions for chain in expression.chains.values()), default=0)
    tolerance, error = settings.bound_tolerance, 1.0
    truncation = Truncation(
        _INITIAL_DEPTH + chain_length, tolerance * _WEIGHT_FACTOR, time.monotonic() + settings.get_stage_seconds()
    )
    while True:
        chart = Chart(evaluator, truncation)
        try:
            posteriors = _solve_chart(chart, root, evidence, targets)
        except EvaluationTimeout:
            raise _make_tolerance_error(tolerance, error, "the time was up") from None
        error = max((float(posterior.marginals.errors.max(initial=0)) for posterior in posteriors), default=1)
        if posteriors and error <= tolerance:
            break
        if not chart.is_truncated or truncation.max_depth > MAX_TABLED_DEPTH:
            raise _make_tolerance_error(tolerance, error, "the result may depend on infinitely many instances")
        truncation = truncation._replace(
            max_depth=2 * truncation.max_depth, min_weight=truncation.min_weight * _WEIGHT_FACTOR
        )
    if require_exact and any(method != "exact" for _, _, method in posteriors):
        problem = "the answers depend on an infinite recursion, so they can only be bounded"
        raise RefusedError(format_option("method", "exact"), problem, f"leave out {quote_option('method')}")
    return TabledQuery(posteriors, len(chart.polynomials), truncation.max_depth)


def _find_evidence_link(compiled_model: CompiledModel) -> SlotDefinition | None:
    """Return a reference by which a stored observation or a constraint may depend on an instance from `--new`.

    Lazy evaluation would miss that evidence unless the query itself follows the reference.
    """
    compiler = compiled_model.compiler
    links = compiler.count_constraints.find_coupled_definitions()
    if compiler.constraints or any(template.observed_value for template in compiled_model.attributes.values()):
        links += [
            definition
            for definition in compiler.analyzer.get_definitions()
            for _, fill in definition.fills
            if isinstance(fill, spec.AmongFill) or (isinstance(fill, spec.ChainFill) and definition.target.has_rows)
        ]
    relations = {step.model_class.relation for step in compiler.instances.named_instances}
    reaching = compiler.analyzer.find_definitions_reaching(links) if links else ()
    return next((definition for definition in reaching if definition.model_class.relation in relations), None)


def _make_tolerance_error(tolerance: float, error: float, reason: str) -> ToleranceError:
    problem = f"the tolerance {tolerance:g} was not met: the answers are only known to ±{error:.2g}, as {reason}"
    fix = f"make each step more likely to end the recursion, or raise {format_option('tolerance')}"
    return ToleranceError("the recursive model", problem, fix)


def _apply_intervention(
    evaluator: MemberEvaluator, root: Instance, expression: spec.ParsedExpression, text: str
) -> None:
    """Assign the state `text` to the attribute `expression`. The instances on its chain are then not tabled."""
    rules, instance = evaluator.rules, root
    segments = expression.chains[expression.tree.unnest().name]
    resolved = rules.resolver.resolve_name(segments, rules.create_expression_scope(expression, None).context)
    assert isinstance(resolved, ResolvedName)
    rules.intern_chain(resolved.slot_chain)

    def reject_goal(_: object) -> None:
        raise Unsupported(f"{expression.text} is reached by a conditional, bound or same-as reference")

    for step in resolved.slot_chain[1:]:
        (((instance, _), _),) = evaluator.compute_outcomes((instance, rules.intern_chain((step,))), reject_goal)
        instance.is_tabled = False
    cpd = rules.compile_expression(expression, None).template.cpd
    assert isinstance(cpd, DeterministicCpd)
    if not (states := cpd.state_orders[0]) and text.lower() not in ("false", "true"):
        raise Unsupported(f"{expression.text} is set, and declares no `states`")
    if (state := parse_state(text, states := states or (False, True))) is None:
        raise QuestionError(expression.location, *describe_invalid_state(text, expression.text, states))
    instance.assigned_values[segments[-1].name.lower()] = state


def _solve_chart(chart: Chart, root: Instance, evidence: list[Rule], targets: list[Rule]) -> list[TabledPosterior]:
    """Return the posteriors of `targets`, or none if the evidence was not derived within the truncation."""
    history, evidence_requests = chart.start_history(root), []
    for rule in evidence:
        evidence_requests.append(request := chart.solve_request(history, rule))
        if any(not isinstance(value, bool | None) for value in request.answers):
            raise QuestionError(rule.template.location, "it is not a condition", "compare it with a state, as in X = v")
        if True not in request.answers:
            upper = bound_probabilities(chart.polynomials).upper
            if chart.is_truncated or any(upper[earlier.variable] >= _NEGLIGIBLE for earlier in evidence_requests):
                return []
            problem = f"this cannot be true{', given the evidence before it' if evidence_requests[1:] else ''}"
            raise ImpossibleEvidenceError(rule.template.location, problem, "correct or remove the evidence")
        history = request.answers[True]
    requests = [chart.solve_request(history, rule) for rule in targets]
    bounds = bound_probabilities(chart.polynomials)
    if not chart.is_truncated and bounds.upper[history.variable] < _MIN_EVIDENCE_PROBABILITY:
        problem = f"the evidence has a probability below {_MIN_EVIDENCE_PROBABILITY:g}, at which tabling underflows"
        raise RefusedError("the recursive model", problem, "give evidence on fewer instances")
    if not bounds.lower[history.variable] or not all(request.answers for request in requests):
        return []
    method = "bounded" if bounds.is_cyclic or chart.is_truncated else "exact"
    return [
        TabledPosterior(
            QueryTarget(rule.template.name, rule.template, None),
            _compute_marginals(rule, [*evidence_requests, request], bounds, method == "exact"),
            method,
        )
        for rule, request in zip(targets, requests, strict=True)
    ]


def _compute_marginals(rule: Rule, requests: list[Request], bounds: SolutionBounds, is_exact: bool) -> SparseMarginals:
    """Return the distribution of the answer to the last of `requests`, given that the others are true."""
    *evidence_requests, request = requests
    cpd = rule.template.cpd
    assert isinstance(cpd, DeterministicCpd)
    declared = (len(cpd.components) == 1 and get_declared_states(cpd.components[0])) or ()
    values = sorted({*declared, *request.answers}, key=lambda value: _rank_value(value, cpd.state_orders))
    lower, upper = (
        np.array([side[request.answers[value].variable] if value in request.answers else 0 for value in values])
        for side in (bounds.lower, bounds.upper)
    )
    probabilities, errors = lower / lower.sum(), np.zeros(len(values))
    if not is_exact:
        rejected = sum(
            bounds.lower[history.variable]
            for earlier in evidence_requests
            for value, history in earlier.answers.items()
            if value is not True
        )
        # Two bounds on the probability that `lower` leaves out. The first is relative to the probability of the
        # evidence. The second holds at a critical point too, where the first is 1.
        unanswered = sum(bounds.upper[earlier.variable] for earlier in requests)
        undecided = min(
            unanswered + (upper - lower).sum(),
            max(1 - rejected - lower.sum(), 0) + np.finfo(float).eps * len(bounds.lower),
        )
        gains = np.minimum(unanswered + upper - lower, undecided)
        errors = np.maximum(gains / (lower.sum() + gains), probabilities * undecided / (lower.sum() + undecided))
    known = [value for value in values if not isinstance(value, tuple | None)]
    states = DiscreteDomain(tuple(values), infer_values_type(known) if known else "")
    return SparseMarginals(states, np.zeros(len(values), np.int64), np.arange(len(values)), probabilities, errors)


def _rank_value(value: Any, state_orders: Sequence[Sequence[Any] | None]) -> list[tuple[int, Any]]:
    """Return the sort key of `value`: for each component its index in its state order, or its value, with NULL last."""
    return [
        (2, 0) if part is None else (0, order.index(part)) if order and part in order else (1, part)
        for part, order in zip(value if isinstance(value, tuple) else [value], state_orders, strict=True)
    ]
