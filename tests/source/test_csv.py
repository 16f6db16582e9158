"""CSV dialect and type detection: each variant loads as the same table, or raises an error with the cause."""

import csv
import random
from datetime import date, datetime
from pathlib import Path

import pytest

from prmdb.errors import DataError
from prmdb.source.csv.ambiguity import check_unambiguous
from prmdb.source.open_source import open_source
from prmdb_sql import build

SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"
CLEAN = "id,name,score\n1,Ann,1.5\n2,Köln,\n3,Cy,1234.25\n"


def load_table(path):
    with open_source(path) as source:
        table = source.get_table(path.stem)
        check_unambiguous([table])
        return dict(table.columns), source.database.fetch_rows(build.select({}, table.relation, star=True))


@pytest.fixture
def read_csv(tmp_path):
    def write_and_load(text):
        (path := tmp_path / "data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_table(path)

    return write_and_load


@pytest.fixture
def read_column(read_csv):
    def load_column(cells, separator=","):
        types, rows = read_csv(
            f"id{separator}x\n" + "".join(f'{i}{separator}"{cell}"\n' for i, cell in enumerate(cells))
        )
        return types["x"], [row[1] for row in rows]

    return load_column


CSV_VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": "id;name;score\n1;Ann;1,5\n2;Köln;\n3;Cy;1.234,25\n",
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "byte order mark": "\ufeff" + CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "title": "Scores\n" + CLEAN,
    "padded title": "Scores,,\n,,\n" + CLEAN,
    "title block": "Scores\nPrinted:,2026-01-02\n\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("2,K", "\n,,\n   \n2,K") + "\n,,\n",
    "NA": CLEAN.replace("Köln,", "Köln,NA"),
    "padding": ' id , name ,score\n 1 , "Ann",1.5\u00a0\n2,  Köln\t, \n3,Cy , 1234.25\n',
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "quoted thousands": CLEAN.replace("1234.25", '"1,234.25"'),
    "whole numbers from pandas": "id,name,score\n1.0,Ann,1.5\n2.0,Köln,\n3.0,Cy,1234.25\n",
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_load_same_table(read_csv, variant):
    assert read_csv(CSV_VARIANTS[variant]) == (
        {"id": "BIGINT", "name": "VARCHAR", "score": "DOUBLE"},
        [(1, "Ann", 1.5), (2, "Köln", None), (3, "Cy", 1234.25)],
    )


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "12"],
        ["12E3", "5"],
        ["F", "F"],
        ["yes", "no"],
        ["NA", "FR"],
        ["NA", "NA"],
        ["+4930123456"],
        ["12345678901234567890"],
        ["2025-02-30"],
        ["#1", "2"],
        ["1"] * 5000 + ["007"],
        ["1"] * 5000 + ["many"],
    ],
    ids=lambda cells: " ".join(cells[-2:]),
)
def test_text_stays_as_written(read_column, cells):
    assert read_column(cells) == ("VARCHAR", cells)


@pytest.mark.parametrize(
    ("cells", "sql_type", "values"),
    [
        (["TRUE", "false", "NA"], "BOOLEAN", [True, False, None]),
        (["1"] * 5000 + ["1.6"], "DOUBLE", [1] * 5000 + [1.6]),
        ([""] * 5000 + ["2025-01-02"], "DATE", [None] * 5000 + [date(2025, 1, 2)]),
        (["1e-05", "12E3", "NaN", "-inf"], "DOUBLE", [1e-5, 12e3, None, float("-inf")]),
        (["1.234", "5.678"], "DOUBLE", [1.234, 5.678]),
        (["1,234", "1,234,567"], "BIGINT", [1234, 1234567]),
        (["2025-01-02", "2025-01-02T03:04"], "TIMESTAMP", [datetime(2025, 1, 2), datetime(2025, 1, 2, 3, 4)]),
        (["03/04/2021", "25/04/2021"], "DATE", [date(2021, 4, 3), date(2021, 4, 25)]),
        (["03/04/2021", "4/25/2021"], "DATE", [date(2021, 3, 4), date(2021, 4, 25)]),
        (["3 April 2021", "Apr 4, 2021"], "DATE", [date(2021, 4, 3), date(2021, 4, 4)]),
        (["", ""], "VARCHAR", [None, None]),
    ],
)
def test_type_inference_uses_all_cells(read_column, cells, sql_type, values):
    assert read_column(cells) == (sql_type, values)


def test_decimal_separator_is_inferred_from_other_column(read_csv):
    assert read_csv("a;b\n1.234;0,5\n")[1] == [(1234, 0.5)]
    assert read_csv("a;b\n1.234;0.5\n")[1] == [(1.234, 0.5)]


def test_row_labels_and_a_single_column(read_csv):
    assert read_csv(",x\n0,a\n1,b\n") == ({"column0": "BIGINT", "x": "VARCHAR"}, [(0, "a"), (1, "b")])
    assert read_csv('heads\ntrue\n\nfalse\n""\n\n\n')[1] == [(True,), (None,), (False,), (None,)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,4,5\n6,7\n", "data.csv:3: this row has 3 cells"),
        ('a,b\n1,"x\ny"\nEND\n', "data.csv:4: this row has 1 cell"),
        ("a,b\n" + "1,2\n" * 500 + "3,4,5", "data.csv:502: "),
        ("a,b\n1,2,3\n4,5,6\n", "data.csv:2: "),
        ("name\nAnn\nCy\nDoe, Jo\n", "data.csv:4: this row has 2 cells"),
        ('a,b\n1,"x\n2,y\n', "data.csv:2: the quotes"),
        ("id,day\n1,01/01/2021\n2,03/04/2021\n", "data.csv:3: day is 03/04/2021, which may mean 2021-04-03 or 2021-03"),
        ("id,day\n1,21/04/03\n2,21/04/25\n", "data.csv:2: day is 21/04/03, and its two-digit year may be the first"),
        ("id,day\n1,03/04/21\n", "data.csv:2: day is 03/04/21, which may mean 2021-04-03 or 2021-03-04"),
        ("id;x\n1;1.234\n", "data.csv:2: x is 1.234, which may mean 1.234 or 1234"),
        ("a,A\n1,2\n", "two columns are named a"),
        ("a,,c\n1,2,3\n", "data.csv:2: '2' is in column 2, which has no name"),
        ("1,Ann\n2,Cy\n", "data.csv:1: this should be the header"),
        ("id,a,b\n,kg,cm\n1,2,3\n2,3,4\n", "data.csv:2: this looks like a second header"),
        ("id,a\n1,2\nid,a\n3,4\n", "data.csv:3: the header is repeated"),
        ("id,a\n1,2\n3,4\nTotal,6\n", "data.csv:4: the last row"),
        ("id,a\n1,2\n3,4\n,\nSource: the census,\nAll rights reserved,\n", "data.csv:5: .* looks like a note"),
        ("\n\n", "empty"),
        (CLEAN.encode("utf-16-le"), "cannot be decoded(.|\n)*utf-16-le"),
        ("a,b\n1,2\n".encode("utf-16-le"), "UTF-16 with no byte order mark"),
        (b"a,b\n1,\x81\n", "cannot be decoded"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_malformed_csv_reports_line(read_csv, text, message):
    with pytest.raises(DataError, match=message):
        read_csv(text)


def test_key_only_last_row_is_not_footer(read_csv):
    assert read_csv("name,a\nAnn Lee,1\n,\nBo Yu,2\nCy Ng,\n")[1] == [("Ann Lee", 1), ("Bo Yu", 2), ("Cy Ng", None)]


@pytest.mark.parametrize("seed", range(3))
def test_special_characters_round_trip_in_order(tmp_path, seed):
    rng = random.Random(seed)
    pieces = ["a", ",", '"', "\n", "\r\n", ";", "#", "\\", " ", "é", "7,x,y\n"]
    rows = [(i, *("x" + "".join(rng.choices(pieces, k=6)) + "y" for _ in "ab")) for i in range(20_000)]
    with (path := tmp_path / "data.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "a", "b"), *rows])
    assert load_table(path)[1] == rows


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the public data is not beside the project")
def test_real_files():
    types, people = load_table(SHARED_DATA / "pedigree" / "minnbreast.csv")
    assert (len(people), types["sex"], types["endage"], types["cancer"]) == (28_081, "VARCHAR", "DOUBLE", "BIGINT")
    assert load_table(SHARED_DATA / "football" / "bundesliga.csv")[1][0][:3] == (
        "2010-11",
        date(2010, 8, 20),
        "FC Bayern München",
    )
