"""Without a template, `init` infers keys, references, attributes and parents, and generates a valid model."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import prmdb
from prmdb.model.loader import load_model

TEAMS = "name,city\nAjax,A\nPSV,E\nAZ,K\n"


def init_and_check(db, **options):
    """Run `init` on `db`, check the generated model, and return its classes and the notes."""
    notes = prmdb.init(db, **options).attrs["notes"]
    prmdb.open("model.yaml", db=db if isinstance(db, dict) else None).check()
    return load_model(Path("model.yaml")).classes, "\n".join(notes)


def get_references(spec):
    return {
        reference.name: (reference.to, *reference.via, *["optional"] * bool(reference.fills))
        for reference in spec.references.values()
    }


def get_parents(spec):
    return {attribute.name: [parent.text for parent in attribute.parents] for attribute in spec.attributes.values()}


def test_references_are_inferred_from_names_and_values(write_csv_files):
    classes, _ = init_and_check(
        write_csv_files(
            teams=TEAMS,
            people="PersonID,manager_id,shirt\n1,,1\n2,1,2\n3,1,3\n",
            game="id,home,best_person_id,goals\n1,Ajax,3,1\n2,PSV,,2\n3,AZ,1,3\n4,AZ,1,3\n",
            entry="game_id,person_id\n1,1\n1,2\n2,1\n",
            card="id,person_id,game_id\n1,2,1\n2,2,1\n",
        )
    )
    assert {name: spec.key for name, spec in classes.items()} == {
        "card": ("id",),
        "entry": ("game_id", "person_id"),
        "game": ("id",),
        "people": ("PersonID",),
        "teams": ("name",),
    }
    assert get_references(classes["game"]) == {
        "home": ("Teams", "home"),
        "best_person": ("People", "best_person_id", "optional"),
    }
    assert get_references(classes["people"]) == {"manager": ("People", "manager_id", "optional")}
    assert get_references(classes["card"])["entry"] == ("Entry", "game_id", "person_id")


@pytest.mark.parametrize(
    ("column", "cells", "note"),
    [
        ("room_id", "1,a\n1,a\n9,a\n", "1 of its 3 values are not keys of room, such as 9"),
        ("place_id", "1,a\n2,a\n2,a\n", "small numbers can be so by chance"),
    ],
)
def test_unverified_reference_is_commented_out(write_csv_files, column, cells, note):
    classes, notes = init_and_check(write_csv_files(room="id\n1\n2\n", desk=f"{column},x\n{cells}"))
    assert get_references(classes["desk"]) == {}
    assert note in notes
    assert f"# {column[:-3]}: {{to: Room, via: {column}}}" in Path("model.yaml").read_text()


def test_possibly_missing_header_is_reported(write_csv_files):
    assert "a column named 5" in init_and_check(write_csv_files(age="ann,5\nbo,4\ncy,3\n"))[1]


def test_007_is_not_the_key_7(write_csv_files):
    classes, notes = init_and_check(write_csv_files(agent="id\n7\n12\n", job="id,agent_id\n1,007\n2,12\n3,12\n"))
    assert (get_references(classes["job"]), "such as 007" in notes) == ({}, True)


def test_violated_foreign_key_is_ignored():
    with closing(sqlite3.connect("shop.sqlite")) as connection:
        connection.executescript("""
            CREATE TABLE shop (id INTEGER PRIMARY KEY, code TEXT UNIQUE);
            CREATE TABLE sale (id INTEGER PRIMARY KEY, shop_id REFERENCES shop, paid BOOLEAN);
            CREATE TABLE sign (id INTEGER PRIMARY KEY, code TEXT REFERENCES shop (code));
            INSERT INTO shop VALUES (1, 'a'); INSERT INTO sign VALUES (1, 'a');
            INSERT INTO sale VALUES (1, 1, 1), (2, 5, 0), (3, 1, NULL);
        """)
    classes, notes = init_and_check("shop.sqlite")
    assert (get_references(classes["sale"]), get_references(classes["sign"])) == ({}, {"code": ("Shop", "code")})
    assert "not keys of shop, such as 5" in notes


def test_a_repeated_id_is_not_the_key(write_csv_files):
    classes, _ = init_and_check(write_csv_files(answer="id,row,ok\n1,5,true\n1,6,false\n1,6,\n"))
    assert classes["answer"].key == ("row_2",)
    assert prmdb.open("model.yaml").query("Answer[3].ok").probability.tolist() == [0.5, 0.5]


def test_low_cardinality_columns_become_attributes(create_database):
    db = create_database("""
        CREATE TYPE mood AS ENUM ('sad', 'glad');
        CREATE TABLE t AS SELECT range AS id, range % 2 = 0 AS even, ['high', 'low', 'medium'][range % 3 + 1] AS size,
            (range % 3 / 10)::FLOAT AS share, (range % 2 * 1.5)::DECIMAL(5, 2) AS price, range * 7 AS amount, 1 AS same,
            ['sad', 'glad'][range % 2 + 1]::mood AS mood, ['007', '1', 'NA', ''][range % 4 + 1] AS badge,
            DATE '2020-01-01' + (range % 2)::INT AS day, [range % 2] AS list, NULL::INT AS never,
            [0.5, 'nan'::DOUBLE][range % 2 + 1] AS odd
        FROM range(120)
    """)
    classes, notes = init_and_check(db)
    assert {name: list(map(str, attribute.states)) for name, attribute in classes["t"].attributes.items()} == {
        "even": ["False", "True"],
        "size": ["low", "medium", "high"],
        "share": ["0", "0.1", "0.2"],
        "price": ["0", "1.5"],
        "mood": ["sad", "glad"],
        "badge": ["007", "1"],
    }
    assert "In t.badge, '', 'NA' is taken as unknown" in notes


def generate_school_tables(row_count, seed=0):
    rng = np.random.default_rng(seed)
    course = pd.DataFrame({"id": range(200), "hard": rng.random(200) < 0.5, "noise": rng.integers(3, size=200)})
    exam = pd.DataFrame({"course_id": rng.integers(200, size=row_count), "revised": rng.random(row_count) < 0.5})
    exam["dice"] = rng.integers(6, size=row_count)
    pass_probability = 0.5 + 0.35 * exam.revised - 0.35 * course.hard[exam.course_id].to_numpy()
    exam["passed"] = pd.array(rng.random(row_count) < pass_probability, dtype="boolean")
    return {"course": course, "exam": exam}


@pytest.mark.parametrize("rows", [2_000, 50_000])
def test_structure_search_recovers_true_parents(rows):
    classes, _ = init_and_check(generate_school_tables(rows))
    result = get_parents(classes["exam"])
    assert (result["revised"], result["dice"], sorted(result["passed"])) == ([], [], ["course.hard", "revised"])


def test_reference_parent_is_learned_per_target_row(write_csv_files):
    sales = "".join(
        f"{index},{'abc'[index % 3]},{('yes', 'no', 'no')[index % 3] * (index > 2)}\n" for index in range(60)
    )
    classes, _ = init_and_check(write_csv_files(shop="id\na\nb\nc\n", sale=f"id,shop_id,paid\n{sales}"))
    assert get_parents(classes["sale"]) == {"paid": ["shop"]}
    prmdb.open("model.yaml").learn("fitted.yaml")
    answer = prmdb.open("fitted.yaml").query("Sale.paid", where="paid IS NULL")
    assert answer.probability[answer.state == "yes"].tolist() == pytest.approx([19.5 / 20, 0.5 / 20, 0.5 / 20])


def test_at_most_one_parent_has_missing_values():
    tables = generate_school_tables(4_000)
    for table, column in (("course", "hard"), ("exam", "revised"), ("exam", "passed")):
        tables[table][column] = tables[table][column].astype("boolean").mask(tables[table].index % 9 == len(column))
    assert len(get_parents(init_and_check(tables)[0]["exam"])["passed"]) == 1


def test_unreadable_tables_and_result_tables_are_skipped(write_csv_files, create_database):
    classes, notes = init_and_check(write_csv_files(good="id,x\n1,2\n", bad="a,b\n1,2,3\n"))
    assert (list(classes), "bad.csv:2: this row has 3 cells" in notes) == (["good"], True)
    with pytest.raises(prmdb.DataError, match="this row has 3 cells"):
        prmdb.init("data", table=["good", "bad"])
    init_and_check(
        create_database("CREATE TABLE coin AS SELECT range % 2 = 0 AS heads FROM range(4); CREATE TABLE none (x INT)")
    )
    prmdb.open("model.yaml").infer()
    prmdb.open("model.yaml").query("Coin.heads", out="data.duckdb")
    assert list(init_and_check("data.duckdb")[0]) == ["coin", "none"]
    assert list(init_and_check("data.duckdb", table="COIN")[0]) == ["coin"]


def test_only_an_unedited_model_is_replaced(write_csv_files, run_command):
    write_csv_files(teams=TEAMS)
    assert run_command("init", "--db", "data")[0] == run_command("init", "--db", "data")[0] == 0
    Path("model.yaml").write_text(edited := Path("model.yaml").read_text().replace("Teams", "Club"))
    for out in ("model.yaml", "data/teams.csv", "data", "nowhere/model.yaml"):
        exit_code, output = run_command("init", "--db", "data", "--out", out)
        assert (exit_code, output.startswith(f"error: --out {out}: ")) == (1, True)
    assert (Path("model.yaml").read_text(), Path("data/teams.csv").read_text()) == (edited, TEAMS)


def test_database_path_is_relative_to_model_file(write_csv_files):
    Path("models").mkdir()
    prmdb.init(write_csv_files(teams=TEAMS), out="models/first.yaml")
    assert '\ndatabase: "../data"\n' in Path("models/first.yaml").read_text()
    assert prmdb.open("models/first.yaml").check().rows.tolist() == [3]


def test_dataframe_key_with_nulls_becomes_optional_reference():
    tables = {"team": pd.DataFrame({"id": [1, 2]}), "player": pd.DataFrame({"team_id": [1, None, 2, 2]})}
    assert get_references(init_and_check(tables)[0]["player"]) == {"team": ("Team", "team_id", "optional")}


def test_ambiguous_and_mixed_type_columns_are_reported(write_csv_files):
    classes, notes = init_and_check(
        write_csv_files(t="day,stars\n" + "03/04/2021,1\n05/06/2021,2\n" * 4 + "03/04/2021,two\n")
    )
    assert list(classes["t"].attributes) == ["stars"]
    assert "t.csv:2: day is 03/04/2021, which may mean" in notes
    assert "it has 'two' among its numbers" in notes
