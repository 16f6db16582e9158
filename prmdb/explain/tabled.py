"""Explains a query that is answered by tabled evaluation. It has no ground network, so there are no paths."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sqlglot import exp

from prmdb.arrays import FloatArray, concat_ints
from prmdb.batching import BatchStack
from prmdb.budget import check_deadline
from prmdb.compiler.model import CompiledModel
from prmdb.engines.base import Unsupported
from prmdb.engines.settings import EngineSettings
from prmdb.engines.tabling.query import TabledPosterior, solve_tabled
from prmdb.errors import QuestionError, ToleranceError
from prmdb.explain.context import RECOVERABLE_ERRORS, format_error_reason
from prmdb.explain.mutual_information import bound_information_error, compute_bits
from prmdb.explain.value_of_information import MIN_BITS, InformationGain, format_unranked_notes, select_top_gains
from prmdb.ir.domains import format_state
from prmdb.model.expressions import parse_expression
from prmdb.options import QueryModifiers
from prmdb.planner.planner import is_exact_required

# A smaller change of a probability is rounding error.
_MIN_DELTA = 1e-14
_FAILURES = (*RECOVERABLE_ERRORS, ToleranceError, Unsupported)


class TabledExplanation:
    """Explains the `baseline` posterior under `modifiers`, by one more evaluation for each piece of evidence.

    Attributes:
        notes: Messages about the evidence and the candidates that could not be ranked.
    """

    def __init__(
        self,
        compiled_model: CompiledModel,
        baseline: TabledPosterior,
        modifiers: QueryModifiers,
        settings: EngineSettings,
    ) -> None:
        self._compiled_model, self._baseline = compiled_model, baseline
        self._modifiers, self._settings = modifiers, settings
        self.notes: list[str] = []

    def _solve_query(self, texts: Sequence[str], modifiers: QueryModifiers) -> list[TabledPosterior]:
        settings = self._settings
        return solve_tabled(self._compiled_model, texts, modifiers, settings, is_exact_required(settings)).posteriors

    def _iter_reduced_modifiers(self) -> Iterator[tuple[str, QueryModifiers]]:
        """Yield the label of each piece of evidence, and the modifiers without it."""
        for keyword in ("given", "likelihood"):
            texts = getattr(self._modifiers, keyword)
            for index, text in enumerate(texts):
                others: dict[str, Any] = {keyword: (*texts[:index], *texts[index + 1 :])}
                yield f"--{keyword} {text}", self._modifiers._replace(**others)

    def build_leave_one_out_columns(self, top: int) -> list[dict[str, Any]]:
        """Return the result columns of each of the `top` pieces of evidence, by the total variation distance that
        their removal causes.
        """
        parts = []
        for label, modifiers in self._iter_reduced_modifiers():
            try:
                (posterior,) = self._solve_query([self._baseline.target.text], modifiers)
            except _FAILURES as error:
                self.notes.append(f"Not ranked: {label}, since forgetting fails. {_format_failure(error)}.")
                continue
            states = list(dict.fromkeys([*posterior.marginals.states.values, *self._baseline.marginals.states.values]))
            baseline, baseline_errors = _align_states(self._baseline, states)
            probabilities, errors = _align_states(posterior, states)
            deltas, errors = probabilities - baseline, errors + baseline_errors
            if (abs(deltas) > errors + _MIN_DELTA).any():
                parts.append(
                    {
                        "kind": "without",
                        "variable": label,
                        "state": list(map(format_state, states)),
                        "baseline": baseline,
                        "probability": probabilities,
                        "delta": deltas,
                        "error": errors,
                        "method": "exact" if posterior.method == self._baseline.method == "exact" else "bounded",
                    }
                )
        return sorted(parts, key=lambda part: -round(abs(part["delta"]).sum(), 12))[:top]

    def rank_candidates(self, candidates: Sequence[str], top: int) -> list[InformationGain]:
        """Return the `top` of the expressions `candidates` by their mutual information with the target."""
        target_text, component_count = _strip_tuple(self._baseline.target.text)
        gains: list[InformationGain] = []
        failures: dict[str, list[str]] = {}
        names = [text for text in dict.fromkeys(candidates) if text != self._baseline.target.text]
        pending = BatchStack([names] if names else [])
        for batch in pending:
            texts = [f"({target_text}, {_strip_tuple(text)[0]})" for text in batch]
            try:
                joints = {joint.target.text: joint for joint in self._solve_query(texts, self._modifiers)}
            except _FAILURES as error:
                if batch[1:]:
                    pending.push_batches([batch[: len(batch) // 2], batch[len(batch) // 2 :]])
                else:
                    failures.setdefault(_format_failure(error), []).append(batch[0])
                continue
            for name, text in zip(batch, texts, strict=True):
                gains.append(_compute_information_gain(name, joints[text], component_count))
        self.notes += format_unranked_notes(failures)
        return select_top_gains((gain for gain in gains if gain.bits > MIN_BITS), top)


def _format_failure(error: Any) -> str:
    """Return the reason for `error`, unless the whole run has timed out."""
    check_deadline("evaluating generic instances")
    return f"Tabling does not apply, as {error}" if isinstance(error, Unsupported) else format_error_reason(error)


def _strip_tuple(text: str) -> tuple[str, int]:
    """Return the comma-separated components of the expression `text`, and their number."""
    tree = parse_expression(text, text, QuestionError).tree
    return (text.strip()[1:-1], len(tree.expressions)) if isinstance(tree, exp.Tuple) else (text, 1)


def _align_states(posterior: TabledPosterior, states: list[Any]) -> FloatArray:
    """Return the probabilities and the errors of `posterior` for `states`, as two rows."""
    marginals = posterior.marginals
    # A state that was not derived has at most the probability that the others may lack.
    aligned = np.array([[0], [marginals.errors.sum()]]).repeat(len(states), axis=1)
    aligned[:, list(map(states.index, marginals.states.values))] = marginals.probabilities, marginals.errors
    return aligned


def _compute_information_gain(name: str, joint: TabledPosterior, component_count: int) -> InformationGain:
    """Return the mutual information between the first `component_count` components of `joint` and the others."""
    rows: dict[Any, int] = {}
    columns: dict[Any, int] = {}
    cells = [
        (rows.setdefault(value[:component_count], len(rows)), columns.setdefault(value[component_count:], len(columns)))
        for value in joint.marginals.states.values
    ]
    table = np.zeros((len(rows), len(columns)))
    table[*zip(*cells, strict=True)] = joint.marginals.probabilities
    bits = compute_bits(table, concat_ints(len(columns)))[0]
    error = bound_information_error(min(joint.marginals.errors.sum(), 1), table.size)
    return InformationGain(name, float(bits), float(error), joint.method, None)
