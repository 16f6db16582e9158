"""Runner for the examples in the docs. The info string of a code fence selects the action.

    yaml file=PATH    is written to PATH, whatever its language
    yaml append=PATH  is appended to PATH
    console           each `$ prmdb …` line is run, and must print the lines under it; `...` matches any text
    pycon             is run as a doctest
    sql db=PATH       is run on that DuckDB file
    csv result        must equal the result of the preceding `sql` fence
    sh, text, none    is not run

A page's examples run in order, in one empty directory.
"""

import csv
import doctest
import io
import re
import shlex
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import duckdb
from markdown_it import MarkdownIt

from prmdb_cli.main import run

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


class Fence(NamedTuple):
    location: str
    words: list[str]
    text: str


def parse_fences(page):
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [
        Fence(f"{page.name}:{token.map[0] + 1}", token.info.split(), token.content)
        for token in tokens
        if token.type == "fence"
    ]


def run_page(page):
    """Run the examples of `page` in the current directory."""
    namespace, result = {}, None
    for fence in parse_fences(page):
        match fence.words:
            case [_, option] if option.startswith("file="):
                path = Path(option.removeprefix("file="))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(fence.text, encoding="utf-8")
            case [_, option] if option.startswith("append="):
                with Path(option.removeprefix("append=")).open("a", encoding="utf-8") as file:
                    file.write(fence.text)
            case ["console"]:
                _run_console(fence)
            case ["pycon"]:
                _run_python(fence, namespace)
            case ["sql", option] if option.startswith("db="):
                result = run_sql_as_csv(option.removeprefix("db="), fence.text)
            case ["csv", "result"]:
                _assert_output_matches(fence.location, fence.text, result)
            case words:
                assert words in ([], ["sh"], ["text"]), f"{fence.location}: mark this fence as {__file__} describes"


def run_command(line):
    """Run the command `line` and return its exit code and its interleaved stdout and stderr."""
    program, *arguments = shlex.split(line)
    assert program == "prmdb", f"only prmdb is run, so `{line}` belongs in an `sh` fence"
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        return run(arguments), output.getvalue()


def run_sql_as_csv(database, query):
    with duckdb.connect(database) as connection:
        connection.execute(query)
        header, rows = [column[0] for column in connection.description], connection.fetchall()
    cells = [[str(cell).lower() if isinstance(cell, bool) else cell for cell in row] for row in rows]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([header, *cells])
    return text.getvalue()


def _run_console(fence):
    preamble, *steps = re.split(r"^\$ ", fence.text, flags=re.MULTILINE)
    assert not preamble, f"{fence.location}: a console fence starts with `$ `"
    for step in steps:
        line, _, expected = step.partition("\n")
        code, output = run_command(line)
        _assert_output_matches(f"{fence.location}: {line}", expected, output)
        assert code == (1 if expected.startswith("error:") else 0), f"{fence.location}: {line} exits {code}:\n{output}"


def _run_python(fence, namespace):
    test = doctest.DocTestParser().get_doctest(fence.text, namespace, fence.location, None, None)
    report = io.StringIO()
    outcome = doctest.DocTestRunner(verbose=False).run(test, out=report.write, clear_globs=False)
    assert outcome.attempted, f"{fence.location}: a pycon fence needs `>>>` lines"
    assert not outcome.failed, report.getvalue()
    namespace.update(test.globs)


def _assert_output_matches(location, expected, output):
    is_same = doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS)
    assert is_same, f"{location}\nThe page shows:\n{expected}\nIt gives:\n{output}"
