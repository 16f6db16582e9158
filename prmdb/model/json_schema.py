"""The JSON Schema that editors use to complete and validate a model file."""

from pathlib import Path


def read_json_schema() -> str:
    return Path(__file__).with_name("prmdb.schema.json").read_text(encoding="utf-8")
