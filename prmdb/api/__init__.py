"""The Python API: each command as a method or a function, with its options as keywords and its result as a frame."""

from prmdb.api.functions import demo, from_yaml, import_model, init, open, schema
from prmdb.api.keywords import Limits, Question
from prmdb.api.model import OpenModel
from prmdb.errors import StaleError

__all__ = [
    "Limits",
    "OpenModel",
    "Question",
    "StaleError",
    "demo",
    "from_yaml",
    "import_model",
    "init",
    "open",
    "schema",
]
