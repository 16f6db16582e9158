"""The reference pages list every command, option, keyword, exception and limit."""

import re

import pytest

import prmdb
from docs.examples import ROOT
from prmdb.api import Question
from prmdb.model import limits
from prmdb_cli.app import COMMANDS, build_command_group

PYTHON_PAGE = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")


def read_sections(page):
    """Return the text of `page` by second-level heading. The introduction is keyed by the page title."""
    parts = (ROOT / "docs" / page).read_text(encoding="utf-8").split("\n## ")
    return {part.partition("\n")[0].strip("#` "): part for part in parts}


def find_options(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))


def get_command_options(command):
    return find_options(" ".join(name for parameter in command.params for name in parameter.opts))


@pytest.mark.parametrize("name", COMMANDS)
def test_command_section_lists_all_options(name):
    page = read_sections("commands.md")
    assert name in page, f"docs/commands.md has no section for {name}"
    assert f"[`{name}`](#{name})" in page["Commands"]
    assert get_command_options(build_command_group().commands[name]) <= find_options(
        page[name] + page["Shared options"]
    )


def test_documented_options_match_existing_options():
    page = read_sections("commands.md")
    existing = set().union(*map(get_command_options, [build_command_group(), *build_command_group().commands.values()]))
    assert get_command_options(build_command_group()) <= find_options(page["Commands"])
    assert find_options("\n".join(page.values())) <= existing | {"--help"}


def test_python_keywords_and_errors_are_documented():
    names = [*Question.__annotations__, *(name for name in prmdb.__all__ if "Error" in name)]
    assert [name for name in names if f"{name}`" not in PYTHON_PAGE] == []


def test_documented_limits_match_constants():
    documented = re.findall(r"\| ([\d,]+) \|", read_sections("language.md")["Limits"])
    assert sorted(documented) == sorted(f"{value:,}" for name, value in vars(limits).items() if name.isupper())
