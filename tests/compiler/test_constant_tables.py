"""Plain tables of a wide class are read into arrays, with the results and the errors of the general compiler."""

import itertools
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import prmdb
from oracle.runner import get_seeds
from prmdb.model import fast_attributes
from prmdb.model.loader import parse_model

DOMAINS = [(False, True), (0, 1), (2, 5, 7), ("low", "High", "mid"), ("only",)]
ATTRIBUTE_COUNT = 9


def format_literal(state):
    return repr(state).lower() if isinstance(state, bool) else repr(state)


def format_test(name, state):
    return f"{'NOT ' * (not state)}{name}" if isinstance(state, bool) else f"{name} = {state!r}"


def generate_network(rng):
    """Return the YAML of a random network, its stored tables, and the states, parents and CPT of each attribute."""
    lines, tables, variables = [], {}, []
    for index in range(ATTRIBUTE_COUNT):
        states = DOMAINS[rng.integers(len(DOMAINS))]
        parents = rng.permutation(index)[: rng.integers(4)].tolist()
        parent_states = [variables[parent][0] for parent in parents]
        cpt = rng.dirichlet(np.ones(len(states)), list(map(len, parent_states)))
        rows = list(zip(itertools.product(*parent_states), cpt.reshape(-1, len(states)).tolist(), strict=True))
        names = [f"a{parent}" for parent in parents]
        lines += [f"a{index}:", f"  states: [{', '.join(map(format_literal, states))}]"]
        if rng.random() < 0.4:
            records = [
                (version, *configuration, state, probability if version else 1 / len(states))
                for configuration, probabilities in rows
                for state, probability in zip(states, probabilities, strict=True)
                for version in (0, 3)
            ]
            tables[f"t{index}"] = pd.DataFrame(records, columns=["version", *names, "state", "probability"])
            on = "".join(f", {name}: {name}" for name in names)
            lines.append(f"  p: {{table: t{index}, on: {{version: 3{on}}}}}")
        else:
            # Each case shadows the `else`, which has the first row.
            lines.append("  p:")
            for configuration, probabilities in [*rows[1:], (None, rows[0][1])]:
                condition = (
                    " AND ".join(map(format_test, names, configuration, strict=True)) if configuration else "else"
                )
                entries = map("{}: {}".format, map(format_literal, states), probabilities, strict=True)
                lines.append(f"    - {condition}: {{{', '.join(entries)}}}")
        variables.append((states, parents, cpt))
    header = "classes:\n  Patient:\n    table: cases\n    attributes:\n"
    return header + "".join(f"      {line}\n" for line in lines), tables, variables


def compute_marginals(variables, observations, intervened):
    operands = []
    for index, (states, parents, cpt) in enumerate(variables):
        if index == intervened:
            operands += [np.eye(len(states))[0], [index]]
            continue
        operands += [cpt, [*parents, index]]
        if observations.get(index) is not None:
            operands += [np.eye(len(states))[states.index(observations[index])], [index]]
    joint = np.einsum(*operands, range(len(variables)))
    return [np.einsum(joint, range(len(variables)), [index]) / joint.sum() for index in range(len(variables))]


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(4))
def test_marginals_match_full_joint(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    text, tables, variables = generate_network(rng)
    # One attribute is observed on every row, and two on some.
    rows = [
        {
            index: variables[index][0][rng.integers(len(variables[index][0]))]
            if index == 3 or row_id == index % 3
            else None
            for index in (3, 7, 8)
        }
        for row_id in range(3)
    ]
    cases = pd.DataFrame([{f"a{index}": state for index, state in row.items()} for row in rows]).convert_dtypes()
    model = prmdb.from_yaml(text, {**tables, "cases": cases.assign(id=range(3))})
    targets = [f"Patient.a{index}" for index in range(ATTRIBUTE_COUNT)]

    def assert_marginals(intervened, **keywords):
        marginals = [compute_marginals(variables, row, intervened) for row in rows]
        expected = np.concatenate([marginal for by_row in zip(*marginals, strict=True) for marginal in by_row])
        actual = model.query(targets, **keywords)
        assert actual.probability.to_numpy() == pytest.approx(expected, abs=1e-12)
        assert actual.variable.iloc[-1] == "Patient[2].a8"

    assert_marginals(4, do=f"Patient.a4 = {format_literal(variables[4][0][0])}")
    monkeypatch.setattr("prmdb.compiler.model.compile_table_cpd", lambda *_: pytest.fail("a table was compiled to SQL"))
    assert_marginals(None)


def query_or_get_error(definition, table):
    padding = "".join(f"      c{index}: {{p: 0.5}}\n" for index in range(8))
    text = f"classes:\n  Net:\n    rows: [{{id: 1}}]\n    attributes:\n{padding}      x: {definition}\n"
    text += "      s: {states: [a, b], p: {a: 0.25, b: 0.75}}\n      y: {p: [x: 0.5, else: 0.25]}\n"
    try:
        result = prmdb.from_yaml(text, {"t": pd.DataFrame(table)}).query(["Net.y", "Net.s"])
    except prmdb.PrmdbError as error:
        return str(error)
    return result.probability.round(12).tolist()


STORED = "{p: {table: t, on: {s: s}}}"
VALID_TABLE = {"s": ["a", "b"], "state": [True, False], "probability": [1.0, 1.0]}


@pytest.mark.parametrize(
    ("definition", "changes"),
    [
        ("{p: {true: 0.5, false: 0.25}}", {}),
        ("{p: 1.5}", {}),
        ("{p: [c0: 0.5]}", {}),
        ("{p: [s = 'z': 0.5, else: 0.1]}", {}),
        ("{p: [s: 0.5, else: 0.1]}", {}),
        ("{p: [y: 0.5, else: 0.1]}", {}),
        ("{p: [c0 AND NOT c0: 0.5, else: 0.1]}", {}),
        ("{observed: 7, p: 0.5}", {}),
        ("{observed: true, p: [c0: 0, else: 0]}", {}),
        ("{p: {table: missing, on: {s: s}}}", {}),
        ("{p: {table: t, on: {missing: s}}}", {}),
        (STORED, {"s": ["a", "c"]}),
        (STORED, {"state": ["TRUE", "false"]}),
        (STORED, {"state": ["true", "maybe"]}),
        (STORED, {"probability": [1.0, None]}),
    ],
)
def test_invalid_and_unusual_tables_match_general_compiler(definition, changes, set_tuning):
    actual = query_or_get_error(definition, VALID_TABLE | changes)
    set_tuning(min_constant_table_attributes=100)
    assert actual == query_or_get_error(definition, VALID_TABLE | changes)


def parse_or_get_error(text):
    try:
        return repr(parse_model(text, Path("a.yaml")).classes)
    except prmdb.PrmdbError as error:
        return str(error)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(1))
def test_plain_attribute_parser_matches_general_parser(seed, monkeypatch):
    monkeypatch.setattr("prmdb.model.yaml_loader._FAST_PARSER_MIN_CHARACTERS", 0)
    declarations = [
        "{observed: true, p: {table: t, on: {k: 3, v: b}}}",
        "{states: [low, table, 'a b'], observed: c, p: [b = 1 AND NOT c: {low: 0.5, table: 0.5}, else: {a b: 1}]}",
        "{states: {from: 0, to: 2}, p: {0: 0.25, 2: 0.75}}",
        "{p: [b: 0.5, else: {true: 1e-3, false: 0.999}]}",
    ]
    rng, words = random.Random(seed), ["null", "else", "<<", "V", "v", "p", "f(a", "b)", "[]", "{}", "0", "''", "on"]
    for declaration in declarations.copy():
        tokens = declaration.replace(",", " ,").replace(":", " :").replace("}", " }").replace("{", "{ ").split()
        positions = [index for index, token in enumerate(tokens) if token.isalnum()]
        for index in rng.choices(positions, k=40):
            declarations.append(" ".join([*tokens[:index], rng.choice(words), *tokens[index + 1 :]]).replace(" :", ":"))
    texts = [f"classes:\n  A:\n    table: a\n    attributes:\n      x: {text}\n" for text in declarations]
    actual = list(map(parse_or_get_error, texts))
    monkeypatch.setattr(fast_attributes.PlainAttributeParser, "try_parse_attribute", lambda *_: None)
    assert actual == list(map(parse_or_get_error, texts))
