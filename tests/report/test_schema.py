"""The JSON Schema and the model loader accept the same models and keys."""

import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

import prmdb
from docs.examples import PAGES, ROOT, parse_fences
from prmdb.model.loader import load_model
from prmdb.model.yaml_nodes import YamlEntry
from prmdb_cli.main import run

SCHEMA = prmdb.schema()
VALIDATOR = Draft7Validator(SCHEMA)
MODEL_DIRECTORIES = [
    ROOT / "datasets",
    ROOT / "benchmarks",
    ROOT.parent / "shared" / "models",
    ROOT.parent / "shared" / "cases",
]
MODEL_FILES = [
    path
    for directory in MODEL_DIRECTORIES
    for path in sorted(directory.rglob("*.yaml"))
    if "classes:" in path.read_text("utf-8")
]

CLOSED_WORLD = """
database: data
encoding: utf-8
parameters: {rate: 1.5}
classes:
  Team:
    table: team
    key: [id]
    attributes:
      Level: {states: {from: 0, to: 2}, p: {poisson: rate}, observed: null, private: true}
      Form: {states: [Low, High], p: {weights: {Low: 1, High: 2}}}
      Mood: {states: [Low, High], p: {ordered_logit: level, cuts: [0]}}
      Luck: {p: {table: luck, on: {Level: level}}}
      Fit: {parents: [level], p: [{level > 1: 0.9}, {else: {true: 0.5, false: 0.5}}]}
      Good: {value: level = 2}
  Big: {extends: Team, where: size > 9}
  Town: {sql: SELECT 1 AS id}
  Game:
    rows: [{Id: 1}]
    references:
      Host: {to: Team, via: id, inverse: games, fill: none, private: false}
"""
OPEN_WORLD = """
classes:
  Part:
    attributes: {Powered: {}, Other: null}
  Machine:
    attributes: {Size: {states: [1, 2], p: {weights: 1}}}
    references:
      Parts: {to: Part, count: size, bind: {Powered: true}}
      Spare: {to: Part, fill: {among: Part, weight: 1, distinct: true}}
      Main: {to: Part, fill: [{size > 1: generic Part}, {else: {among: parts}}]}
"""
# The schema cannot distinguish a misspelled key of these distributions from a state name.
REALS = """
backtest: {keep: [Trial.Dose]}
classes:
  Trial:
    rows: [{id: 1}]
    frequency: 2
    attributes:
      Dose: {type: real}
      Works: {p: {logit: dose}}
      Size: {p: [{works: {normal: 0, sd: 1}}, {else: {student_t: 0, scale: 1, df: 4}}]}
      Cost: {p: [{works: {lognormal: 0, sd: 1}}, {else: {gamma: 1, shape: 2}}]}
      Cases: {p: [{works: {binomial: 0.5, trials: 9}}, {else: {negative_binomial: 1, dispersion: 2}}]}
      Gain:
        type: real
        regression: [dose, id]
        coefficients:
          intercept: 0
          sd: 1
          terms: [{smooth: [dose], effects: [[0, 0], [1, 1]]}, {levels: [id], effects: [[1, 0]]}]
          variance: {intercept: 0}
"""


def parse_as_json(text):
    """Parse YAML `text` with every key converted to a string, as an editor does."""
    return json.loads(json.dumps(YAML(typ="safe", pure=True).load(text), default=str))


def list_schema_errors(text):
    return [error.message for error in VALIDATOR.iter_errors(parse_as_json(text))]


def iter_key_sets(subschema):
    """Yield the property names of each mapping with fixed keys in `subschema`."""
    if isinstance(subschema, dict):
        yield from [frozenset(subschema["properties"])] if "properties" in subschema else []
        for child in subschema.values():
            yield from iter_key_sets(child)


def test_the_command_prints_a_valid_schema(capsys):
    assert run(["schema"]) == 0
    assert json.loads(capsys.readouterr().out) == SCHEMA
    Draft7Validator.check_schema(SCHEMA)


@pytest.mark.parametrize("path", MODEL_FILES, ids=lambda path: "/".join(path.parts[-2:]))
def test_every_model_file_validates(path):
    messages = list_schema_errors(path.read_text(encoding="utf-8"))
    assert [("'stats'" in message) for message in messages] == (
        [True] if path.parent.name == "refuses_misspelt_key" else []
    )


def test_loadable_documented_models_validate(tmp_path):
    texts = [fence.text for page in PAGES for fence in parse_fences(page) if fence.words[:1] == ["yaml"]]
    loaded = [text for text in texts if is_loadable(text, tmp_path)]
    assert len(loaded) > 5 and [message for text in loaded for message in list_schema_errors(text)] == []


def is_loadable(text, directory):
    Path(directory, "m.yaml").write_text(text, encoding="utf-8")
    try:
        return bool(load_model(directory / "m.yaml"))
    except prmdb.PrmdbError:
        return False


@pytest.mark.parametrize("text", [CLOSED_WORLD, OPEN_WORLD], ids=["closed", "open"])
def test_schema_rejects_misspelled_keys(text):
    assert list_schema_errors(text) == []
    keys = frozenset().union(*iter_key_sets(SCHEMA))
    for match in re.finditer(r"\b([a-z_]+):", text):
        # The schema cannot distinguish a single key with a scalar value from a state name.
        if match[1] in keys and not text.startswith(("poisson:", "weights: 1"), match.start()):
            assert list_schema_errors(f"{text[: match.end(1)]}x{text[match.end(1) :]}"), match[1]


def test_example_models_use_every_key():
    assert list_schema_errors(REALS) == []
    assert frozenset().union(*iter_key_sets(SCHEMA)) <= set(re.findall(r"(\w+):", CLOSED_WORLD + OPEN_WORLD + REALS))


def test_loader_and_schema_have_same_keys(tmp_path, monkeypatch):
    loader_key_sets, fields = set(), YamlEntry.get_fields

    def record_fields(entry, known_keys, example, errors):
        loader_key_sets.add(frozenset(known_keys))
        return fields(entry, known_keys, example, errors)

    monkeypatch.setattr(YamlEntry, "get_fields", record_fields)
    assert all(is_loadable(text, tmp_path) for text in (CLOSED_WORLD, OPEN_WORLD, REALS))
    assert loader_key_sets == set(iter_key_sets(SCHEMA))


@pytest.mark.parametrize(
    "body",
    [
        "{table: a, sql: SELECT 1}",
        "{where: x}",
        "{rows: {id: 1}}",
        "{table: a, attributes: {x: {p: 0.5, value: 1}}}",
        "{table: a, attributes: {x: {p: [0.5, 0.5]}}}",
        "{table: a, attributes: {x: {p: [{a: 0.5, b: 0.5}]}}}",
        "{table: a, attributes: {x: {states: {from: 0}}}}",
        "{table: a, attributes: {x: {private: maybe}}}",
        "{table: a, references: {x: {via: x}}}",
    ],
)
def test_schema_and_loader_reject_invalid_structure(body, tmp_path):
    text = f"classes: {{A: {body}}}"
    assert list_schema_errors(text) and not is_loadable(text, tmp_path)
