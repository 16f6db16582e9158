"""Probabilistic relational models over the tables that you already have.

import prmdb

model = prmdb.open("university.yaml")
model.query("Student.smart", given="Registration[4].grade = A")
"""

lazy from importlib.metadata import version as _get_version

from prmdb.errors import (
    DatabaseError,
    DataError,
    ImpossibleEvidenceError,
    ModelError,
    PrmdbError,
    QuestionError,
    RefusedError,
    SeveralErrors,
    ToleranceError,
)

# The API imports pandas, which the command line must not load.
lazy from prmdb.api import OpenModel, StaleError, demo, from_yaml, import_model, init, open, schema

__all__ = [
    "DataError",
    "DatabaseError",
    "ImpossibleEvidenceError",
    "ModelError",
    "OpenModel",
    "PrmdbError",
    "QuestionError",
    "RefusedError",
    "SeveralErrors",
    "StaleError",
    "ToleranceError",
    "demo",
    "from_yaml",
    "import_model",
    "init",
    "open",
    "schema",
]


def __getattr__(name: str) -> str:
    if name == "__version__":
        return _get_version("prmdb")
    raise AttributeError(f"module 'prmdb' has no attribute {name!r}")
