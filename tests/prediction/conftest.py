import pytest

import prmdb


@pytest.fixture
def open_model(tmp_path):
    """A function that opens a model from its YAML text, with DataFrames as its tables."""

    def open_text(text, **tables):
        (tmp_path / "model.yaml").write_text(text)
        return prmdb.open(tmp_path / "model.yaml", db=tables or None)

    return open_text
