"""Recursion with growing bindings: stochastic grammars against the inside algorithm, and functions of a string."""

from functools import cache
from itertools import product

import numpy as np
import pytest

from fixtures.result_helpers import assert_bounds, get_error_message, get_probability
from oracle.runner import get_seeds

STRINGS = """
Text:
  references: {tail: {to: Text}}
  attributes:
    done: {p: 1}
    head: {states: [a, b, c], p: {a: 1}}
Letter:
  extends: Text
  attributes: {done: {p: 0}}
Join:
  extends: Text
  references:
    front: {to: Text}
    back: {to: Text}
    shorter: {to: Join, bind: {front: front.tail, back: back}}
    tail: {to: Text, fill: [front.done: back.tail, else: shorter]}
  attributes:
    done: {value: front.done AND back.done}
    head: {value: CASE WHEN front.done THEN back.head ELSE front.head END}
""" + "".join(f"L{letter}: {{extends: Letter, attributes: {{head: {{p: {{{letter}: 1}}}}}}}}\n" for letter in "abc")

PICK = """
    Text:
      references: {tail: {to: Text, inverse: before}, before: {to: Text, inverse: tail}}
      attributes: {bit: {p: CASE WHEN before.bit THEN 0.8 ELSE 0.1 END}}
    Start: {extends: Text, attributes: {bit: {p: 0.9}}}
    Pick:
      references:
        text: {to: Text}
        again: {to: Pick, bind: {text: text.tail}}
      attributes:
        stops: {p: %(stop)s}
        bit: {value: CASE WHEN stops THEN text.bit ELSE again.bit END}
    Program:
      rows: [{id: 1}]
      references:
        text: {to: Start}
        pick: {to: Pick, bind: {text: text}}
"""
INDEPENDENT_PICK = PICK.replace("CASE WHEN before.bit THEN 0.8 ELSE 0.1 END", "0.3")

LINKS = """
    Link:
      references: {next: {to: Link, bind: {index: index + 1}, fill: [index < 399: generic, else: none]}}
      attributes:
        index: {states: {from: 0, to: 399}}
        coin: {p: 0.3}
        holds: {p: "CASE WHEN coalesce(next.holds, true) THEN %s ELSE 0 END"}
"""


def format_grammar(grammar):
    """Return the classes for `grammar`, which maps each nonterminal to the probability of each right-hand side."""
    lines = [STRINGS]
    for symbol, rules in grammar.items():
        lines += [f"{symbol}:", "  references:"]
        for rule in (rule for rule in rules if len(rule) == 2):
            lines += [f"    {side}{rule}: {{to: {part}}}" for side, part in zip("lr", rule, strict=True)]
            lines.append(f"    j{rule}: {{to: Join, bind: {{front: l{rule}.text, back: r{rule}.text}}}}")
        fills = [f"rule = '{rule}': {f'j{rule}' if len(rule) == 2 else f'generic L{rule}'}" for rule in rules]
        lines.append(f"    text: {{to: Text, fill: [{', '.join(fills)}]}}")
        lines.append(f"  attributes: {{rule: {{states: {list(rules)}, p: {rules}}}}}")
    return "\n".join(lines)


def format_condition(word):
    chains = [f"s.text{'.tail' * index}" for index in range(len(word) + 1)]
    letters = [f"NOT {chain}.done AND {chain}.head = '{letter}'" for chain, letter in zip(chains, word, strict=False)]
    return " AND ".join([*letters, f"{chains[-1]}.done"])


def compute_inside(grammar, word):
    """Return the probability that S derives `word` by each of its rules."""

    @cache
    def compute_rule(symbol, rule, text):
        if len(rule) == 1:
            return grammar[symbol][rule] * (text == rule)
        splits = ((text[:index], text[index:]) for index in range(1, len(text)))
        return grammar[symbol][rule] * sum(
            compute_symbol(rule[0], left) * compute_symbol(rule[1], right) for left, right in splits
        )

    def compute_symbol(symbol, text):
        return sum(compute_rule(symbol, rule, text) for rule in grammar[symbol])

    return {rule: compute_rule("S", rule, word) for rule in grammar["S"]}


@pytest.mark.parametrize(("word", "split"), [("abbabaabba", 0.5), ("abbabaabbaababbbaaba", 0.7)])
def test_string_probability_matches_inside_algorithm(open_classes, word, split):
    grammar = {"S": {"SS": split, "a": 0.1, "b": 0.9 - split}}
    frame = open_classes(format_grammar(grammar)).query(format_condition(word), new="s=S")
    expected = sum(compute_inside(grammar, word).values())
    assert_bounds(frame, "true", expected)
    assert frame.probability.iloc[1] == pytest.approx(expected, rel=1e-10, abs=0)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(2))
def test_parse_posterior_matches_inside_algorithm(open_classes, seed):
    rng, pairs = np.random.default_rng(seed), list(map("".join, product("ST", repeat=2)))
    grammar = {
        symbol: dict(
            zip([*rng.choice(pairs, 2, replace=False).tolist(), *"abc"], rng.dirichlet([2] * 5).tolist(), strict=True)
        )
        for symbol in "ST"
    }
    word = "".join(rng.choice(list("abc"), 6))
    frame = open_classes(format_grammar(grammar)).query("s.rule", given=format_condition(word), new="s=S")
    inside = compute_inside(grammar, word)
    for rule, probability in inside.items():
        assert_bounds(frame, rule, probability / sum(inside.values()), tolerance=1e-9)


def test_explanation_of_a_parse_matches_inside_algorithm(open_classes):
    grammar = {"S": {"ST": 0.2, "TS": 0.15, "a": 0.4, "b": 0.25}, "T": {"TT": 0.3, "a": 0.1, "b": 0.6}}
    word, chains = "abbab", [f"s.text{'.tail' * index}" for index in range(6)]
    length = " AND ".join([*(f"NOT {chain}.done" for chain in chains[:-1]), f"{chains[-1]}.done"])
    letters = [f"{chain}.head = '{letter}'" for chain, letter in zip(chains, word, strict=False)]
    model = open_classes(format_grammar(grammar))
    frame = model.explain("s.rule", given=[length, *letters], new="s=S", candidate=["(s.rule = 'ST', s.text.head)"])

    def compute_posterior(words):
        weights = np.array([list(compute_inside(grammar, text).values()) for text in words]).sum(axis=0)
        return weights / weights.sum()

    baseline = compute_posterior([word])
    assert frame[frame.kind == "answer"].probability.to_numpy() == pytest.approx(baseline, abs=1e-10)
    for index, letter in enumerate(letters):
        expected = compute_posterior([word[:index] + other + word[index + 1 :] for other in "ab"])
        rows = frame[frame.variable == f"--given {letter}"]
        assert rows.delta.to_numpy() == pytest.approx(expected - baseline, abs=1e-10)
    # Only ST and TS derive the word, so the candidate determines the rule.
    entropy = -baseline[:2] @ np.log2(baseline[:2])
    assert frame[frame.kind == "next"].bits.item() == pytest.approx(entropy, abs=1e-9)


def test_tabled_explanation_ranks_generic_parts_and_prints_without_paths(open_classes, tmp_path, run_command):
    open_classes(format_grammar({"S": {"SS": 0.3, "a": 0.4, "b": 0.3}}))
    arguments = ("s.text.tail.done", "--new", "s=S", "--given", "s.rule <> 'b'")
    lines = [line.split() for line in run_command("explain", tmp_path / "model.yaml", *arguments)[1].splitlines()]
    assert ["--given", "s.rule", "<>", "'b'", "true", "0.5714", "0.7000", "+0.1286"] in [line[:8] for line in lines]
    # The rule determines the target, whose entropy is that of 4/7.
    assert ["s.rule", "0.9852"] in [line[:2] for line in lines]


def test_recursive_factor_of_a_grammar_converges_when_its_credal_set_is_degenerate(open_classes):
    model = open_classes(format_grammar({"S": {"SS": 0.3, "a": 0.4, "b": 0.3}}))
    # An `executor` excludes tabling.
    assert_bounds(model.query("s.jSS.head", new="s=S", executor="duckdb"), "a", 4 / 7, tolerance=1e-9)


def test_impossible_string_and_infinite_left_recursion_raise(open_classes):
    model = open_classes(format_grammar({"S": {"SS": 0.5, "a": 0.5}}))
    assert "cannot be true" in get_error_message(model.query, "s.rule", given=format_condition("ab"), new="s=S")
    assert "only be bounded" in get_error_message(model.query, format_condition("a"), new="s=S", method="exact")
    model = open_classes(format_grammar({"S": {"TS": 0.5, "a": 0.5}, "T": {"TS": 1}}))
    assert "tolerance 1e-06 was not met" in get_error_message(model.query, "s.text.head", new="s=S")


def test_growing_binding_matches_geometric_series(open_classes):
    stop = 0.1
    frame = open_classes(INDEPENDENT_PICK % {"stop": stop}).query("p.pick.bit", new="p=Program")
    assert_bounds(frame, "true", stop * 0.9 + (1 - stop) * 0.3)


def test_growing_binding_reads_markov_chain(open_classes):
    frame = open_classes(PICK % {"stop": 0.5}).query("p.pick.bit", new="p=Program")
    assert_bounds(frame, "true", 1 / 3 + (0.9 - 1 / 3) * 0.5 / (1 - 0.5 * 0.7))


@pytest.mark.parametrize(
    ("modifiers", "expected"),
    [
        ({"given": "NOT p.text.bit"}, 0.15),
        ({"do": "p.pick.stops = false"}, 0.3),
        ({"do": "p.text.tail.bit = true"}, 0.45 + 0.25 + 0.075),
        ({"likelihood": "p.pick.stops = true: 3, false: 1"}, 0.75 * 0.9 + 0.25 * 0.3),
    ],
)
def test_growing_binding_takes_evidence_and_interventions(open_classes, modifiers, expected):
    frame = open_classes(INDEPENDENT_PICK % {"stop": 0.5}).query("p.pick.bit", new="p=Program", **modifiers)
    assert_bounds(frame, "true", expected)


def test_growing_binding_on_rows_is_refused(open_classes):
    model = open_classes(INDEPENDENT_PICK % {"stop": 0.5})
    assert "longer chain at each level" in get_error_message(model.query, "Program[1].pick.bit")
    model = open_classes(format_grammar({"S": {"SS": 0.5, "a": 0.5}}))
    message = get_error_message(model.query, format_condition("aaa"), new="s=S", method="sample")
    assert "longer chain at each level" in message
    assert "leave out `method`" in message


def test_plan_of_growing_binding_is_tabling(open_classes):
    model = open_classes(INDEPENDENT_PICK % {"stop": 0.5})
    assert "Plan: bounded, by tabled evaluation" in model.explain("p.pick.bit", new="p=Program", plan=True)
    assert "longer chain at each level" in get_error_message(model.explain, "Program[1].pick.bit", plan=True)
    assert "has none" in get_error_message(model.query, "t.bit", new="t=Start", method="laplace")


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (
            """
    Shop:
      rows: [{id: 1, busy: true}]
      attributes: {busy: {p: CASE WHEN count(customers) > 0 THEN 0.9 ELSE 0.1 END}}
    Customer:
      references: {shop: {to: Shop, inverse: customers, fill: [rich: "Shop[1]", else: none]}}
      attributes: {rich: {p: 0.5}}
""",
            0.9,
        ),
        (
            """
    Seat: {rows: [{id: 1}]}
    Customer:
      rows: [{id: 1}]
      references: {seat: {to: Seat, fill: [rich: {among: Seat, distinct: true}, else: none]}}
      attributes: {rich: {p: 0.5}}
""",
            1 / 3,
        ),
    ],
)
def test_unrelated_growing_binding_keeps_outside_evidence(open_classes, classes, expected):
    model = open_classes(INDEPENDENT_PICK % {"stop": 0.5} + classes)
    assert get_probability(model.query("x.rich", new="x=Customer")) == pytest.approx(expected)


def test_step_count_ends_recursion_exactly(open_classes):
    frame = open_classes(LINKS % 0.999).query("x.holds", new="x=Link", do="x.index = 0", method="exact")
    assert get_probability(frame) == pytest.approx(0.999**400, rel=1e-9)


def test_evidence_of_subnormal_probability_is_refused(open_classes):
    model = open_classes(LINKS % 0.156)
    assert "underflows" in get_error_message(model.query, "x.coin", given="x.holds", new="x=Link", do="x.index = 0")
