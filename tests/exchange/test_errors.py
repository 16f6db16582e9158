"""Import errors: invalid files are reported by line, oversized files are rejected, and no output is left."""

import gzip
import re
from pathlib import Path

import pytest

import prmdb
from docs.examples import ROOT
from prmdb.exchange import limits
from prmdb_cli.main import run

VARIABLE_A = "variable a { type discrete [ 2 ] { x, y }; }\n"
VARIABLE_B = VARIABLE_A.replace("variable a", "variable b")
PRIOR_A = "probability ( a ) { table 0.5, 0.5; }\n"
COIN = "class Coin { param int n default 1; boolean heads { [0.5, 0.5] }; }\n"
PURSE = COIN + "class Purse { Coin coin; boolean b dependson coin.heads { *: 1, 0; }; }\n"

ERROR_CASES = [
    ("bif", VARIABLE_A + "probability ( a ) {\n table 0.5 0.5 }", 3, "syntax error"),
    ("bif", VARIABLE_A + "probability ( a ) {\n table 0.5, 0.6; }", 3, "sum to 1.1"),
    ("bif", VARIABLE_A + "probability ( a ) {\n table 1; }", 3, "exactly 2"),
    ("bif", VARIABLE_A + PRIOR_A + "probability ( aa ) { table 1; }", 3, "did you mean a"),
    ("bif", VARIABLE_A + VARIABLE_B + PRIOR_A + "probability ( b | a ) {\n (z) 1, 0; }", 5, "z is not a state of a"),
    (
        "bif",
        VARIABLE_A + VARIABLE_B + PRIOR_A + "probability ( b | a ) { (x) 1, 0; }",
        4,
        r"no probabilities for \(y\)",
    ),
    (
        "bif",
        VARIABLE_A + VARIABLE_B + "probability (a | b) { default 1, 0; }\nprobability (b | a) { default 1, 0; }",
        3,
        "cycle",
    ),
    ("bif", VARIABLE_A + VARIABLE_B + PRIOR_A, 2, "b has no `probability`"),
    ("bif", "", 1, "no variables"),
    ("uai", "MARKOV\n1\n2\n1\n1 1\n2 1 1", 5, "from 0 to 0"),
    ("uai", "MARKOV\n1\n2\n1\n1 0\n2 1\n-1", 7, "zero or more"),
    ("uai", "MARKOV\n1\n2\n1\n1 0\n2 1", 6, "file ends"),
    ("uai", "MARKOV\n1\n2\n1\n1 0\n2 1 1\n1", 7, "after the end"),
    ("uai", "MARKOV\n1\n2\n1\n1 0\n2 0 0", 6, "every assignment has probability 0"),
    ("o3prm", "class A {\n boolean b { [1, 0] }\n}", 3, "syntax error"),
    ("o3prm", "class A {\n bolean b { [1, 0] }; }", 2, "did you mean boolean"),
    ("o3prm", "class A { boolean b {\n [1, 0, 0] }; }", 2, "exactly 2"),
    ("o3prm", "class A { boolean b {\n [1, '1 +'] }; }", 2, "syntax error"),
    ("o3prm", "class A { boolean b {\n [1, 'ln(0)'] }; }", 2, "no finite value"),
    ("o3prm", "class A { boolean b {\n [1, 'x'] }; }", 2, "no parameter x"),
    ("o3prm", "class A {\n boolean b dependson b { *: 1, 0; }; }", 2, "cycle"),
    ("o3prm", "\nclass A extends A { }", 2, "extends itself"),
    ("o3prm", "interface I { boolean b; }\nclass A implements I { }", 2, "has no b"),
    ("o3prm", COIN + "class B extends Coin {\n labels(x, y) heads { [1, 0] }; }", 3, "is compatible with"),
    (
        "o3prm",
        COIN + "class B extends Coin { boolean b dependson heads { true: 1, 0; }; }",
        2,
        "no rule of b fits false",
    ),
    ("o3prm", COIN + "class B { Coin[] c; boolean b dependson c.heads { *: 1, 0; }; }", 2, "many values"),
    ("o3prm", COIN + "class B { Coin[] c; boolean b = exists(c.heads, yes); }", 2, "yes is not a label"),
    ("o3prm", COIN + "class B { Coin[] c; boolean b = exist(c.heads, true); }", 2, "did you mean exists"),
    ("o3prm", COIN + "system s { Coin c(n = 0.5); }", 2, "whole number"),
    ("o3prm", PURSE + "system s { Purse p; }", 3, "p.coin is not assigned"),
    ("o3prm", PURSE + "system s { Purse p;\n p.coin = p; }", 4, "needs a Coin"),
    ("o3prm", PURSE + "system s { Purse p; Coin[2] c;\n p.coin = c; }", 4, "given several"),
    ("o3prm", PURSE + "system s { Purse p; Coin[2] c;\n p.coin = c[2]; }", 4, "index below 2"),
]


@pytest.mark.parametrize(("format", "text", "line", "message"), ERROR_CASES, ids=[case[3] for case in ERROR_CASES])
def test_error_reports_line_number(format, text, line, message):
    Path(f"a.{format}").write_text(text)
    with pytest.raises(prmdb.ModelError, match=message) as raised:
        prmdb.import_model(f"a.{format}", "out")
    assert raised.value.place == f"a.{format}:{line}"
    assert not Path("out").exists()


OVERSIZED_CASES = [
    ("uai", "MARKOV 100001", "variables"),
    ("uai", "MARKOV 2 10000 10000 1 2 0 1", "cells"),
    ("o3prm", COIN + "system s { Coin[1000001] c; }", "instances"),
    ("o3prm", "class A { A[] a; } system s { A[3000] x; x.a = x; }", "links"),
    ("o3prm", "type t int(0, 999999999);", "labels"),
    (
        "o3prm",
        "class C0 { }" + "".join(f"class C{index + 1} extends C{index} {{ }}" for index in range(16)),
        "inheritance",
    ),
    ("o3prm", "".join(f"class C{index} extends C{index + 1} {{ }}" for index in range(1500)), "inheritance"),
    ("o3prm", f"class A {{ boolean b {{ [0, '{'-' * 2000}1'] }}; }}", "formula"),
    ("o3prm", f"class A {{ A a; boolean b dependson {'a.' * 17}b {{ *: 1, 0; }}; }}", "chain"),
]


@pytest.mark.parametrize(("format", "text", "limit_name"), OVERSIZED_CASES, ids=[case[2] for case in OVERSIZED_CASES])
def test_file_exceeding_limit_is_rejected(format, text, limit_name):
    Path(f"a.{format}").write_text(text)
    with pytest.raises(prmdb.RefusedError, match=f"more than .*{limit_name}"):
        prmdb.import_model(f"a.{format}", "out")


def test_oversized_or_truncated_gzip_file_is_rejected():
    Path("a.o3prm.gz").write_bytes(compressed := gzip.compress(b" " * (limits.MAX_O3PRM_BYTES + 1)))
    with pytest.raises(prmdb.RefusedError, match="bytes"):
        prmdb.import_model("a.o3prm.gz", "out")
    Path("a.bif.gz").write_bytes(compressed[:100])
    with pytest.raises(prmdb.ModelError, match="cannot read"):
        prmdb.import_model("a.bif.gz", "out")


def test_documented_limits_match_constants():
    documented = re.findall(
        r"\| ([\d,]+) \|$", (ROOT / "docs/importing.md").read_text().split("## Limits")[1], re.MULTILINE
    )
    assert sorted(documented) == sorted(f"{value:,}" for name, value in vars(limits).items() if type(value) is int)


@pytest.mark.parametrize("change", ["edit", "infer", "remove the model"])
def test_only_unmodified_import_is_replaced(change):
    Path("a.o3prm").write_text(COIN)
    prmdb.import_model("a.o3prm", "out")
    model, path = prmdb.import_model("a.o3prm", "out"), Path("out/model.yaml")
    model.query("Coin.heads")
    prmdb.import_model("a.o3prm", "out")
    changes = {"edit": lambda: path.write_text(path.read_text() + "# Mine\n"), "infer": model.infer}
    changes.get(change, path.unlink)()
    before = {output_path: output_path.read_bytes() for output_path in Path("out").iterdir()}
    with pytest.raises(prmdb.QuestionError, match="would replace"):
        prmdb.import_model("a.o3prm", "out")
    assert {output_path: output_path.read_bytes() for output_path in Path("out").iterdir()} == before


@pytest.mark.parametrize(
    "arguments",
    [
        "absent.bif --out out",
        "a.txt --out out",
        "a.bif --out a.bif",
        "a.bif --out o --system s",
        "a.bif --out o --as-rows",
    ],
)
def test_import_command_exits_1_with_fix(arguments, capsys):
    Path("a.bif").write_text(VARIABLE_A + PRIOR_A)
    assert run(["import", *arguments.split()]) == 1
    assert "fix:" in capsys.readouterr().err
