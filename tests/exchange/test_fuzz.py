"""Importing a mutated file either raises a PrmdbError or produces a model that loads."""

import random
import re
from pathlib import Path

import pytest

import prmdb
from exchange.marginal_helpers import SAMPLES
from oracle.runner import get_seeds

BIF = """network n { property "x"; }
variable a { type discrete [ 2 ] { x, y }; }
variable b { type discrete [ 3 ] { 0, 1, 2 }; }
variable c { type discrete [ 2 ] { true, false }; }
probability ( a ) { table 0.5, 0.5; }
probability ( b | a ) { (x) 0.1, 0.2, 0.7; default 1, 0, 0; }
probability ( c | a, b ) { table 1 1 1 0 0 0 0 0 0 1 1 1; }
"""
FILES = {
    "a.bif": BIF,
    "a.uai": "MARKOV\n3\n2 1 2\n3\n1 0\n2 0 1\n2 2 0\n2 1 1\n2 0.5 1e-3\n4 0 1 2 3\n",
    "b.uai": "BAYES\n2\n2 2\n2\n1 0\n2 0 1\n2 0.5 0.5\n4 1 0 0 1\n",
    "a.uai.evid": "2 0 1 2 0\n",
    **{path.name: path.read_text() for path in sorted(SAMPLES.glob("*.o3prm"))},
}
EDGE_CASE_TOKENS = [
    "0",
    "1",
    "-1",
    "1e999",
    "1e-999",
    "9" * 5000,
    "nan",
    "²",
    "٣",
    "\0",
    "\ufffd",
    "é",
    '"',
    '" "',
    "'",
    "/*",
    "#",
    "*",
    "",
]


def mutate_text(text, rng):
    """Return `text` with random mutations. Most replace one word by another, so that the result still parses."""
    tokens = re.findall(r"\s+|[\d.]*\d|\w+|.", text)
    word_indices = [index for index, token in enumerate(tokens) if token[0].isalnum()]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        index, draw = rng.randrange(len(tokens)), rng.random()
        if draw < 0.55:
            tokens[rng.choice(word_indices)] = tokens[rng.choice(word_indices)]
        elif draw < 0.75:
            tokens[rng.choice([index, rng.choice(word_indices)])] = rng.choice(EDGE_CASE_TOKENS)
        elif draw < 0.9:
            tokens[index] = rng.choice(tokens)
        else:
            tokens[index:] = [""] * len(tokens[index:]) if draw < 0.93 else [tokens[index] * 2, *tokens[index + 1 :]]
    lines = "".join(tokens).split("\n")
    if rng.random() < 0.2:
        lines[rng.randrange(len(lines))] = rng.choice(["", *lines])
    return "\n".join(lines)


def check_model(model):
    """Run `model.check()`, allowing only errors that depend on the instances and so cannot be detected on import."""
    try:
        model.check()
    except prmdb.ImpossibleEvidenceError:
        pass
    except prmdb.PrmdbError as error:
        assert re.search("probabilit|cycle", str(error)), error


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(1))
@pytest.mark.parametrize("name", FILES)
def test_mutated_files_raise_errors_with_location_and_fix(name, seed):
    rng, rejected_count = random.Random(f"{name}{seed}"), 0
    Path("a.uai").write_text(FILES["a.uai"])
    for iteration in range(60):
        Path(name).write_text(text := mutate_text(FILES[name], rng), encoding="utf-8")
        try:
            model = prmdb.import_model(name.removesuffix(".evid"), f"out{iteration}")
        except prmdb.PrmdbError as error:
            assert re.fullmatch(rf"{name}:\d+", error.place) and error.fix, f"{error}\n{text}"
            rejected_count += 1
            continue
        if iteration % 10 == 0:
            check_model(model)
    assert rejected_count > 10
