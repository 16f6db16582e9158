import pytest

from docs.examples import PAGES, run_page

MODEL = "```yaml file=m.yaml\nclasses: {A: {rows: [{id: 1}], attributes: {x: {p: 0.5}}}}\n```\n"


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_produce_documented_output(page):
    run_page(page)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ("```console\n$ prmdb query m.yaml A.x\n...0.4000...\n```", "0.5000"),
        ("```console\n$ prmdb query m.yaml A.y\n...\n```", "exits 1"),
        ("```pycon\n>>> 1 + 1\n3\n```", "Expected"),
        ("```sql db=m.duckdb\nSELECT 1 AS n\n```\n```csv result\nn\n2\n```", "It gives"),
        ("```python\nimport prmdb\n```", "mark this fence"),
    ],
)
def test_incorrect_or_unmarked_example_fails(tmp_path, example, message):
    page = tmp_path / "page.md"
    page.write_text(MODEL + example)
    with pytest.raises(AssertionError, match=message):
        run_page(page)
