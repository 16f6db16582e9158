"""The paths, definitions and thresholds that the architecture pages name agree with the source."""

import ast
import re
import tomllib
from dataclasses import asdict
from importlib import import_module

import pytest

from docs.examples import ROOT
from prmdb.planner.planner import ENGINES
from prmdb.tuning import TuningConfig

ARCHITECTURE, ALGORITHMS = ((ROOT / "docs" / name).read_text("utf-8") for name in ("architecture.md", "algorithms.md"))
DEFINITION_PATTERN = r"`(\w+)`\s+in\s+`(\S+)\.py`"


def get_table_rows(heading):
    """Return the cells of each body row of the table under `heading` in architecture.md."""
    section = ARCHITECTURE.split(f"\n## {heading}\n")[1].split("\n#")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line[:1] == "|"][2:]


def list_defined_names(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name


def parse_number(text):
    base, _, exponent = text.replace(",", "").partition("^")
    return float(base) ** int(exponent or 1)


@pytest.mark.parametrize("text", [ARCHITECTURE, ALGORITHMS], ids=["architecture", "algorithms"])
def test_source_paths_exist(text):
    paths = re.findall(r"`([\w.]+/[\w./]*)`", text)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_names_are_defined_in_the_stated_files():
    definitions = re.findall(DEFINITION_PATTERN, ARCHITECTURE)
    assert definitions
    assert [(name, path) for name, path in definitions if name not in list_defined_names(ROOT / f"{path}.py")] == []


def test_threshold_table_has_every_tuning_field_with_its_default():
    rows = get_table_rows("Thresholds and size limits")
    documented = {name.strip("`"): parse_number(value) for name, value, *_ in rows if re.fullmatch(r"`\w+`", name)}
    assert documented == asdict(TuningConfig())


def test_threshold_table_has_the_values_of_constants():
    rows = get_table_rows("Thresholds and size limits")
    documented = {
        match.groups(): parse_number(value) for name, value, *_ in rows if (match := re.match(DEFINITION_PATTERN, name))
    }
    assert documented
    assert documented == {
        (name, path): getattr(import_module(path.replace("/", ".")), name) for name, path in documented
    }


def test_thresholds_named_in_prose_are_tuning_fields():
    names = set(re.findall(r"`((?:min|max|bytes)_\w+)`", ARCHITECTURE + ALGORITHMS))
    assert names == set(asdict(TuningConfig()))


def test_package_table_is_in_layer_order():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]["contracts"]
    (layers,) = (contract["layers"] for contract in contracts if contract.get("containers") == ["prmdb"])
    documented = [set(re.findall(r"`prmdb/(\w+)", row[0])) for row in get_table_rows("Packages")]
    assert list(filter(None, documented)) == [set(layer.split(" | ")) for layer in reversed(layers)]


def test_engine_table_is_in_planner_order():
    documented = [re.match(r"\[(.+)\]", row[0])[1] for row in get_table_rows("Choosing a plan")]
    assert documented == [entry.engine.name for entry in ENGINES]
