from pathlib import Path

import pytest


@pytest.fixture
def data_directory():
    """The directory of third-party model files, which is outside the repository."""
    directory = Path(__file__).parents[3] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs ../shared/data")
    return directory


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
