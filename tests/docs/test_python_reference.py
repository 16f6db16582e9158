"""Each entry of docs/python.md matches the signature, the keywords and the result columns of its function."""

import inspect
import re

import pandas as pd
import pytest

import prmdb
from docs.examples import ROOT
from prmdb.api import Question

PAGE = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
ENTRIES = dict(re.findall(r"^### `([\w.]+)`\n(.*?)(?=^##)", PAGE, re.MULTILINE | re.DOTALL))
FUNCTIONS = {
    **{f"prmdb.{name}": getattr(prmdb, name) for name in prmdb.__all__ if name.islower()},
    **{f"model.{name}": method for name, method in vars(prmdb.OpenModel).items() if not name.startswith("_")},
}
MODEL = """
classes:
  Lawn:
    table: lawn
    attributes:
      rain: {p: 0.2}
      wet: {p: CASE WHEN rain THEN 0.9 ELSE 0.1 END}
"""
TABLES = {"lawn": pd.DataFrame({"id": [1, 2], "wet": [True, None]})}
SCENARIOS = "SELECT 's' AS scenario, 'do' AS action, 'Lawn' AS class, 2 AS key, 'rain' AS attribute, true AS value"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lawns.yaml").write_text(MODEL)
    return prmdb.open("lawns.yaml", db=TABLES)


def get_parameters(name):
    parameters = inspect.signature(FUNCTIONS[name]).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]


def test_every_function_has_one_entry():
    assert ENTRIES.keys() == FUNCTIONS.keys()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_entry_shows_signature_and_describes_each_parameter(name):
    _, signature, description = " ".join(ENTRIES[name].split()).split("```")
    parameters = get_parameters(name)
    assert signature.removeprefix("text").strip() == f"{name}{inspect.Signature(parameters)}".replace("'", '"')
    named = [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
    assert [parameter for parameter in named if f"`{parameter}`" not in description] == []


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "**" in str(inspect.Signature(get_parameters(name)))])
def test_entry_lists_exactly_the_accepted_shared_keywords(name, model):
    function = getattr(model if name.startswith("model.") else prmdb, name.partition(".")[2])
    arguments = [
        "x"
        for parameter in get_parameters(name)
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD and parameter.default is parameter.empty
    ]

    def is_accepted(keyword):
        # Keywords are checked in order, so the error names `unknown` only if `keyword` is valid.
        with pytest.raises(prmdb.QuestionError) as caught:
            function(*arguments, **{keyword: None, "unknown": None})
        return caught.value.place == "unknown"

    documented = re.findall(r"`(\w+)`", re.search(r"- \[Shared keywords\][^.]*", ENTRIES[name])[0])
    assert set(documented) == set(filter(is_accepted, Question.__annotations__))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("check", ()),
        ("query", ("Lawn.rain",)),
        ("explain", ("Lawn[1].rain",)),
        ("map", ()),
        ("whatif", (SCENARIOS, "Lawn[2].wet")),
        ("sample", ("world.duckdb",)),
        ("export", ("lawns.bif",)),
        ("report", ("lawns.html",)),
    ],
)
def test_entry_lists_result_columns(name, arguments, model):
    assert f"- Returns `{', '.join(getattr(model, name)(*arguments).columns)}`" in ENTRIES[f"model.{name}"]
