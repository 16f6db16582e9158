"""Every command accepts names and states with special characters, and CSV output escapes spreadsheet formulas."""

import csv
import io
from pathlib import Path

import duckdb
import pandas as pd
import pytest

import prmdb

# A table, another that refers to it, their key, and a column of each.
NAMES = {
    "quotes": ('the "shop"', "o'rder", 'k"ey', "it's", 'say "x"'),
    "spaces and dots": ("my shop.v2", "sale  line", "key no.", "a.b", " c d"),
    "reserved": ("group", "order", "select", "else", "null"),
    "own words": ("state", "key", "row", "state", "probability"),
    "alphabets": ("магазин", "销售", "κλειδί", "İçerik", "مدفوع"),
    "yaml and formulas": ("=a: #b", "- {c}, [d]", "@id", "*x\ny", "=1+1"),
}
STATES = ("=cmd|' /C calc'!A0", 'né, "b": #1')


def quote_identifier(name):
    return '"' + name.replace('"', '""') + '"'


@pytest.fixture(params=NAMES)
def shop(request, create_database):
    """40 shops, of which the last is of unknown kind. A sale goes with its shop's kind 9 times in 10."""
    shops, sales, key, kind, paid = map(quote_identifier, NAMES[request.param])
    first, second = ("'" + state.replace("'", "''") + "'" for state in STATES)
    create_database(f"""
        CREATE TABLE {shops} ({key} VARCHAR PRIMARY KEY, {kind} VARCHAR);
        CREATE TABLE {sales} (id INT PRIMARY KEY, {key} VARCHAR REFERENCES {shops}, {paid} BOOLEAN);
        INSERT INTO {shops} SELECT '+s' || range, CASE WHEN range < 39 THEN [{first}, {second}][range % 2 + 1] END
        FROM range(40);
        INSERT INTO {sales} SELECT range, '+s' || range // 10, (range // 10 % 2 = 0) <> (range % 10 = 0)
        FROM range(390);
        INSERT INTO {sales} VALUES (390, '+s39', true), (391, '+s39', NULL);
    """)
    summary = prmdb.init("data.duckdb").set_index("rows")["class"]
    return summary[40], summary[392], NAMES[request.param]


def test_commands_accept_special_names(shop, run_command):
    shops, sales, (shop_table, sale_table, key, kind, paid) = shop
    assert run_command("learn", "model.yaml", "--out", "fitted.yaml")[0] == 0
    model = prmdb.open("fitted.yaml")
    unknown, unpaid = (
        f"{quote_identifier(shops)}['+s39'].{quote_identifier(kind)}",
        f"{quote_identifier(sales)}[391].{quote_identifier(paid)}",
    )
    answer = model.query(unknown)
    assert dict(zip(answer.state, answer.probability, strict=True)) == pytest.approx(
        dict(zip(STATES, (0.9, 0.1), strict=True)), abs=0.02
    )

    line = {"scenario": "=1", "class": shops, "key": "+s39", "attribute": kind, "value": STATES[1]}
    assert model.whatif(pd.DataFrame([line]), unpaid).probability.tolist() == pytest.approx([0.9, 0.1], abs=0.02)

    sql = (
        f"SELECT {quote_identifier(kind)} AS k FROM {quote_identifier(shop_table)} WHERE "
        f"{quote_identifier(key)} = '+s39'"
    )
    worlds = model.simulate(sql, worlds=2000).set_index("k").probability
    assert worlds[STATES[0]] == pytest.approx(0.9, abs=0.05)

    model.sample("world.duckdb")
    with duckdb.connect("world.duckdb") as world:
        assert world.sql(f"SELECT count({quote_identifier(paid)}) FROM {quote_identifier(sale_table)}").fetchall() == [
            (392,)
        ]

    model.infer()
    with duckdb.connect("data.duckdb") as results:
        stored = "SELECT probability FROM posterior.marginals WHERE key = '+s39' AND attribute = ? AND state = ?"
        assert results.execute(stored, [kind, STATES[0]]).fetchall()[0][0] == pytest.approx(answer.probability[0])
        assert results.sql(
            f"SELECT count({quote_identifier(key)}) FROM posterior.{quote_identifier(shops)}"
        ).fetchall() == [(40,)]

    select_all = f"SELECT * FROM {quote_identifier(shops)} ORDER BY {quote_identifier(key)} LIMIT 2"
    for arguments in (["query", "fitted.yaml", unknown], ["simulate", "fitted.yaml", select_all, "--worlds", 64]):
        assert run_command(*arguments, "--out", "result.csv")[0] == 0
        cells = [cell for row in csv.reader(io.StringIO(Path("result.csv").read_text("utf-8"))) for cell in row]
        assert f"'{STATES[0]}" in cells
        assert [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))] == []


def test_template_accepts_special_names(shop):
    _, _, (_, sale_table, key, _, paid) = shop
    prmdb.init("data.duckdb", "items", table=sale_table, column={"student": key, "question": "id % 2", "correct": paid})
    assert prmdb.open("model.yaml").check().rows.tolist() == [392, 40, 2, 392]
