"""Options are validated once, and messages name them by keyword in Python and by flag on the command line."""

import ast
import re
from pathlib import Path

import pytest

import prmdb
import prmdb_sql
from prmdb_cli.main import run

FLAG_PATTERN = re.compile(r"(?<![\w-])--[a-z]{2,}")
# These modules write command lines.
MODULES_WITH_FLAGS = {"scaffold/starter_model.py", "scaffold/prediction/writer.py"}


@pytest.fixture
def model_path(tmp_path):
    path = tmp_path / "coin.yaml"
    path.write_text("classes: {Coin: {rows: [{id: 1}], attributes: {heads: {p: 0.5}}}}")
    return path


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        *[(keyword, True) for keyword in ("top", "seed", "threads", "tolerance", "max_seconds", "memory_limit")],
        ("top", 0),
        ("seed", -1),
        ("seed", 1.5),
        ("threads", 5000),
        ("tolerance", 1),
        ("tolerance", float("nan")),
        ("max_seconds", 0),
        ("max_seconds", "5"),
        ("memory_limit", "much"),
        ("method", ["exact"]),
        ("table", "results"),
        ("out", "results.unknown"),
    ],
)
def test_invalid_option_error_names_keyword(model_path, keyword, value):
    with pytest.raises(prmdb.QuestionError) as caught:
        prmdb.open(model_path).query("Coin.heads", **{keyword: value})
    assert caught.value.place == keyword
    assert not FLAG_PATTERN.search(str(caught.value))


def test_each_front_end_formats_option_and_keeps_user_text(model_path, capsys):
    condition = "seed --seed"
    assert run(["query", str(model_path), "Coin.heads", "--given", condition]) == 1
    assert capsys.readouterr().err.startswith("error: --given seed --seed: ")
    with pytest.raises(prmdb.QuestionError) as caught:
        prmdb.open(model_path).query("Coin.heads", given=condition)
    assert caught.value.place == "given='seed --seed'"


def find_flag_literals(path):
    """Yield the location of each string in the module `path` that contains a flag and is not a docstring."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        is_string = isinstance(node, ast.Constant) and isinstance(node.value, str)
        if is_string and node not in docstrings and FLAG_PATTERN.search(node.value):
            yield f"{path}:{node.lineno}"


@pytest.mark.parametrize("package", [prmdb, prmdb_sql])
def test_library_strings_contain_no_flags(package):
    root = Path(package.__file__).parent
    paths = [path for path in root.rglob("*.py") if path.relative_to(root).as_posix() not in MODULES_WITH_FLAGS]
    assert paths
    assert [location for path in paths for location in find_flag_literals(path)] == [], "use format_option"
