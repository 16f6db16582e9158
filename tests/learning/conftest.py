from pathlib import Path
from textwrap import dedent

import pandas as pd
import pytest

import prmdb


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def open_model():
    """A function that writes YAML text to model.yaml and opens it over tables given as dicts of columns."""

    def open_text(text, **tables):
        Path("model.yaml").write_bytes(dedent(text).lstrip("\n").encode())
        return prmdb.open("model.yaml", db={name: pd.DataFrame(columns) for name, columns in tables.items()} or None)

    return open_text


@pytest.fixture
def learn_model(open_model):
    """A function that runs `learn`, writing fitted.yaml, and returns the result indexed by parameter."""

    def run_learn(text, options=None, **tables):
        return open_model(text, **tables).learn("fitted.yaml", **(options or {})).set_index("parameter")

    return run_learn
