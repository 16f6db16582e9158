from textwrap import dedent

import pytest

from prmdb.model.loader import load_model


@pytest.fixture
def load_yaml(tmp_path):
    def load_text(text):
        path = tmp_path / "model.yaml"
        path.write_text(dedent(text).lstrip("\n"), encoding="utf-8")
        return load_model(path)

    return load_text
