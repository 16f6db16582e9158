"""Runs a case through prmdb's public API and compares the results with an oracle."""

import math
import os
from collections import defaultdict
from contextlib import contextmanager
from decimal import Decimal
from typing import NamedTuple

import duckdb

import prmdb
from oracle.serialization import DATABASE, write_case
from oracle.values import format_label

EXACT_TOLERANCE = 1e-9


def get_seeds(count):
    """Return `count` seeds, scaled by the environment variable PRMDB_TEST_SEEDS (10 gives ten times as many)."""
    return range(math.ceil(count * float(os.environ.get("PRMDB_TEST_SEEDS", "1"))))


class Answer(NamedTuple):
    probability: float
    error: float
    method: str


class CaseRunner:
    """Writes a case to `directory` and calls prmdb on it, recording each call for the failure report."""

    def __init__(self, case, directory, seed):
        self.directory, self.seed = directory, seed
        self.model = write_case(case, directory)
        self.is_in_duckdb = case.storage == "duckdb"
        self.results = directory / (DATABASE if self.is_in_duckdb else "results.duckdb")
        self._steps = []

    @contextmanager
    def annotate_failures(self):
        """Add the steps to reproduce it to any exception raised in the block."""
        try:
            yield self
        except BaseException as error:
            error.add_note(self.report())
            raise

    def report(self):
        return "\n".join([f"seed: {self.seed}", f"directory: {self.directory}", self.model.read_text(), *self._steps])

    def _call_api(self, method, /, *texts, **keywords):
        arguments = [*map(repr, texts), *(f"{name}={value!r}" for name, value in keywords.items())]
        self._steps.append(f"prmdb.open({str(self.model)!r}).{method}({', '.join(arguments)})")
        return getattr(prmdb.open(self.model), method)(*texts, **keywords)

    def query(self, targets, edits, **options):
        frame = self._call_api("query", *map(str, targets), **edits.to_keywords(), **options)
        return _group_by_variable(
            frame[["variable", "state", "probability", "error", "method"]].itertuples(index=False)
        )

    def whatif(self, scenarios, targets, edits, **options):
        frame = self._call_api("whatif", scenarios, target=list(map(str, targets)), **edits.to_keywords(), **options)
        return list(frame.itertuples(index=False))

    def simulate(self, sql, edits, **options):
        """Return (probability, error) for each result row, keyed by the row's label as a joint state."""
        frame = self._call_api("simulate", sql, **edits.to_keywords(), **options).astype(object)
        rows = frame.where(frame.notna(), None).itertuples(index=False)
        return {
            format_label(tuple(map(_convert_decimal, row))): (probability, error) for *row, probability, error in rows
        }

    def infer(self, edits, **options):
        self._call_api(
            "infer", **({} if self.is_in_duckdb else {"out": str(self.results)}), **edits.to_keywords(), **options
        )

    def execute(self, statement):
        self._steps.append(statement)
        with duckdb.connect(self.results) as connection:
            connection.execute(statement)

    def read_published(self):
        """Read the published marginals and log evidence with a plain DuckDB client."""
        with duckdb.connect(self.results, read_only=True) as connection:
            rows = connection.execute(
                "SELECT (class, key, attribute), state, probability, error, method FROM posterior.marginals"
            ).fetchall()
            ((log_evidence,),) = connection.execute("SELECT log_evidence FROM posterior.run").fetchall()
        return _group_by_variable(rows), log_evidence


def _convert_decimal(cell):
    return float(cell) if isinstance(cell, Decimal) else cell


def _group_by_variable(rows):
    answers = defaultdict(dict)
    for variable, state, *answer in rows:
        assert state not in answers[variable], f"{variable} lists the state {state} twice"
        answers[variable][state] = Answer(*answer)
    return dict(answers)


def assert_exact(answers, expected):
    _assert_close(answers, expected, lambda answer: EXACT_TOLERANCE, max_unlisted_probability=0)
    methods_and_errors = {(answer.method, answer.error) for states in answers.values() for answer in states.values()}
    assert methods_and_errors <= {("exact", 0)}, f"the methods and errors are {methods_and_errors}"


def assert_within_errors(answers, expected, tolerance):
    """Assert that sampled `answers` are within three reported errors (about six standard deviations) of `expected`.

    An extra margin of `tolerance` / 10 covers states that are too rare to be sampled often.
    """
    margin = tolerance / 10
    _assert_close(
        answers,
        expected,
        lambda answer: EXACT_TOLERANCE if answer.method == "exact" else 3 * answer.error + margin,
        margin,
    )
    max_error = max(answer.error for states in answers.values() for answer in states.values())
    assert max_error <= tolerance, f"an error of {max_error} misses the tolerance"


def assert_bounded(answers, expected, tolerance):
    """Assert that `answers` are within their error bounds of `expected`, up to rounding, and that no bound exceeds
    `tolerance`.
    """
    _assert_close(answers, expected, lambda answer: answer.error + 1e-12, max_unlisted_probability=0)
    for answer in (answer for states in answers.values() for answer in states.values()):
        assert answer.method == "bounded" or (answer.method, answer.error) == ("exact", 0), answer
        assert 0 <= answer.error <= tolerance, f"an error of {answer.error} misses the tolerance"


def assert_published(runner, oracle):
    answers, log_evidence = runner.read_published()
    # An instance that lacks an attribute of some subclass need not be listed under it.
    defined = {(root, ", ".join(map(str, key)), name) for root, key, name in oracle.network.nodes}
    assert_exact(
        answers,
        {
            name: distribution
            for name, distribution in oracle.compute_marginals().items()
            if name in defined or name in answers
        },
    )
    expected = math.log(oracle.evidence)
    is_close = log_evidence is not None and abs(log_evidence - expected) <= EXACT_TOLERANCE
    assert is_close, f"the log evidence is {log_evidence}, but enumeration gives {expected}"


def get_comparable_marginals(runner, expected):
    """Return the published and expected marginals to compare. An attribute that is always NULL need not be
    published.
    """
    answers, _ = runner.read_published()
    listed = {
        name: distribution
        for name, distribution in expected.items()
        if name in answers or list(distribution) != ["NULL"]
    }
    return {name: distribution for name, distribution in answers.items() if name in expected}, listed


def _assert_close(answers, expected, get_tolerance, max_unlisted_probability):
    """Compare `answers` with `expected`. A state of expected probability 0 is a declared state, so it must be listed
    too.
    """
    assert answers.keys() == expected.keys(), f"the variables are {list(answers)}, but should be {list(expected)}"
    mismatches = []
    for variable, expected_states in expected.items():
        actual_states = answers[variable]
        is_listed = all(
            state in actual_states or 0 < probability <= max_unlisted_probability
            for state, probability in expected_states.items()
        )
        is_close = all(
            abs(answer.probability - expected_states.get(state, 0)) <= get_tolerance(answer)
            for state, answer in actual_states.items()
        )
        if not (is_listed and is_close):
            summary = {state: answer[: 2 if answer.error else 1] for state, answer in actual_states.items()}
            mismatches.append(f"{variable}\n  prmdb:       {summary}\n  enumeration: {expected_states}")
    assert not mismatches, "\n".join(mismatches)
