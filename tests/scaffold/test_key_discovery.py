"""`init` finds undeclared keys and references from names and values, and no false ones."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import prmdb
from oracle.runner import get_seeds
from prmdb.scaffold.key_discovery import discover_keys
from prmdb.scaffold.key_names import is_identifier_name
from prmdb.scaffold.profiles import profile_table
from prmdb.source.open_source import open_source
from prmdb_sql.database import Database

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the public data is not beside the project")


def discover_schema(db):
    """Return each table's key, and the accepted foreign keys as `table.columns -> target`."""
    with open_source(db) as source:
        profiles = {name: profile_table(source.database, source.get_table(name)) for name in source.list_table_names()}
        keys, foreign_keys = discover_keys(source.database, profiles)
    links = {
        f"{table}.{','.join(key.source_keys)} -> {key.target}"
        for table in foreign_keys
        for key in foreign_keys[table]
        if not key.rejection_reason
    }
    return {table: ",".join(key) for table, key in keys.items()}, links


def make_frames(**tables):
    return {name: pd.DataFrame(columns) for name, columns in tables.items()}


def cycle_values(values, row_count):
    """Return `row_count` of `values` in a shuffled order, each about equally often."""
    return np.random.default_rng(len(values)).permutation(np.resize(np.array(values), row_count))


ENTITIES = ["customer", "category", "branch", "supplier", "device", "warehouse", "campaign"]
NAMING_STYLES = [
    (lambda entity: entity, lambda entity: "id", lambda words: "_".join([*words, "id"])),
    (lambda entity: f"tbl_{entity}", lambda entity: f"id_{entity}", lambda words: "_".join(["id", *words])),
    (str.title, lambda entity: f"{entity.title()}No", lambda words: "".join(map(str.title, [*words, "no"]))),
    (
        lambda entity: {"category": "categories", "branch": "branches"}.get(entity, f"{entity}s"),
        lambda entity: f"{entity}ID",
        lambda words: words[0] + "".join(map(str.title, words[1:])) + "ID",
    ),
]


def generate_schema(seed):
    """Return random tables, with their planted keys and links in the form of `discover_schema`."""
    rng = np.random.default_rng(seed)
    name_table, name_key, name_reference = NAMING_STYLES[seed % len(NAMING_STYLES)]
    tables, keys, links, key_values = {}, {}, set(), {}
    for entity in map(str, rng.choice(ENTITIES, 4, replace=False)):
        table, row_count = name_table(entity), int(rng.integers(60, 300))
        ids = [
            np.arange(1, row_count + 1),
            rng.choice(10**6, row_count, replace=False),
            np.array([f"{entity[:2]}{index}" for index in range(row_count)]),
        ][rng.integers(3)]
        columns = {
            name_key(entity): ids,
            "quantity": rng.integers(1, 9, row_count),
            "x1": rng.integers(1, 50, row_count),
        }
        key_values[entity], keys[table] = ids, name_key(entity)
        for target, target_ids in key_values.items():
            roles = [[], [["parent"]]] if target == entity else [[], [[]], [["old"], ["billing"]]]
            for role in roles[rng.integers(len(roles))]:
                values = pd.Series(rng.choice(target_ids, row_count))
                match rng.integers(4):
                    case 0:
                        values = values.mask(rng.random(row_count) < 0.3)
                    case 1:
                        values[:2] = 10**7 if values.dtype.kind == "i" else "lost"
                    case 2:
                        values = values.astype(str)
                columns[name_reference([*role, target])] = values
                links.add(f"{table}.{name_reference([*role, target])} -> {name_table(target)}")
        tables[table] = pd.DataFrame(columns)
    first, second = list(key_values)[:2]
    pair = [name_reference([first]), name_reference([second])]
    link_rows = pd.DataFrame(
        {pair[0]: rng.choice(key_values[first], 900), pair[1]: rng.choice(key_values[second], 900)}
    )
    tables["contract"] = link_rows.drop_duplicates().assign(level=lambda rows: rng.integers(1, 5, len(rows)))
    tables["log"] = tables["contract"].sample(1500, replace=True, random_state=seed)[pair].assign(amount=7)
    keys |= {"contract": ",".join(pair), "log": ""}
    links.add(f"log.{','.join(pair)} -> contract")
    for table in ("contract", "log"):
        links |= {f"{table}.{pair[0]} -> {name_table(first)}", f"{table}.{pair[1]} -> {name_table(second)}"}
    return tables, keys, links


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(8))
def test_planted_keys_and_links_are_recovered(seed):
    tables, keys, links = generate_schema(seed)
    assert discover_schema(tables) == (keys, links)


def test_model_of_planted_schema_passes_check():
    tables, _, _ = generate_schema(3)
    prmdb.init(tables)
    assert prmdb.open("model.yaml", db=tables).check().rows.tolist() == [len(rows) for rows in tables.values()]


def test_roles_and_abbreviations_name_their_targets():
    tables = make_frames(
        Employees={"EmployeeID": range(1, 10), "ReportsTo": [2, None, 2, 2, 2, 5, 5, 2, 5]},
        Shippers={"ShipperID": [1, 2, 3]},
        Departments={"id": [1, 2, 3, 4], "manager_id": [2, 5, 5, 1]},
        Orders={
            "OrderID": range(1, 41),
            "ShipVia": cycle_values([1, 2, 3], 40),
            "SalesRepId": cycle_values([3, 4], 40),
            "dept_id": cycle_values([1, 2], 40),
            "Quantity": cycle_values([1, 2, 3], 40),
        },
    )
    assert discover_schema(tables)[1] == {
        "Employees.ReportsTo -> Employees",
        "Departments.manager_id -> Employees",
        "Orders.ShipVia -> Shippers",
        "Orders.SalesRepId -> Employees",
        "Orders.dept_id -> Departments",
    }


def test_integers_inside_a_range_of_ids_are_not_links():
    tables = make_frames(
        tracks={"id": range(1, 201), "track_number": cycle_values(range(1, 13), 200)},
        ratings={"id": range(1, 201), "previous": cycle_values([0, 1, 2], 200)},
        results={"resultId": range(1, 301), "laps": cycle_values(range(1, 70), 300)},
        sprint_results={"resultId": range(1, 41), "grid": cycle_values(range(1, 21), 40)},
        album={
            "id": range(1, 501),
            "rating": cycle_values(range(1, 6), 500),
            "tracks": cycle_values(range(1, 20), 500),
            "track_no": cycle_values(range(1, 20), 500),
            "price": cycle_values(range(1, 301), 500),
            "studio_id": cycle_values(range(1, 31), 500),
        },
    )
    assert discover_schema(tables)[1] == set()


def test_values_alone_identify_a_target():
    sparse_ids = np.random.default_rng(0).choice(10**5, 80, replace=False)
    tables = make_frames(
        a={"id": sparse_ids},
        b={"id": range(1, 401)},
        c={"tag": [f"tag{index}" for index in range(50)]},
        d={
            "x": cycle_values(sparse_ids[:40], 900),
            "y": cycle_values(range(1, 401), 900),
            "z": cycle_values([f"tag{index}" for index in range(20)], 900),
        },
    )
    assert discover_schema(tables)[1] == {"d.x -> a", "d.y -> b", "d.z -> c"}


def test_composite_keys_may_have_counters_and_dates():
    seasons = [(year, team) for year in range(2000, 2006) for team in "ABCD"]
    stints = [(f"p{player}", year, stint) for player in range(12) for year in range(2000, 2006) for stint in (1, 2)]
    hours = pd.date_range("2020-01-01", periods=30, freq="h")
    tables = make_frames(
        Teams={"yearID": [year for year, _ in seasons], "teamID": [team for _, team in seasons]},
        Series={"yearID": range(2000, 2006), "teamIDwinner": list("ABABCA"), "teamIDloser": list("CDDCAB")},
        weather={"park": np.repeat(["N", "S"], 30), "time_hour": np.tile(hours, 2), "temp": np.arange(60) / 7},
        games={"crowd": np.arange(90) / 3, "time_hour": cycle_values(hours, 90), "park": cycle_values(["N", "S"], 90)},
    )
    tables["Batting"] = pd.DataFrame(stints, columns=["playerID", "yearID", "stint"]).assign(
        teamID=cycle_values(list("ABCD"), len(stints))
    )
    keys, links = discover_schema(tables)
    assert (keys["Batting"], keys["weather"]) == ("playerID,yearID,stint", "park,time_hour")
    assert links >= {
        "Batting.yearID,teamID -> Teams",
        "Series.yearID,teamIDwinner -> Teams",
        "Series.yearID,teamIDloser -> Teams",
        "games.park,time_hour -> weather",
    }


def test_tables_with_equal_keys_refer_one_way():
    tables = make_frames(
        film_text={"film_id": range(1, 21), "plot": ["x"] * 20, "cast": ["y"] * 20},
        film={"film_id": range(1, 21)},
        copy={"copy_id": range(1, 61), "film_id": cycle_values(range(1, 21), 60)},
    )
    assert discover_schema(tables)[1] == {"film_text.film_id -> film", "copy.film_id -> film"}


def test_unnamed_first_column_is_the_key_of_a_mentioned_table():
    tables = make_frames(district={"A1": [1, 2, 3], "A4": [70, 90, 80]}, client={"district_id": [1, 1, 3]})
    assert discover_schema(tables) == ({"district": "A1", "client": ""}, {"client.district_id -> district"})


def test_keys_of_two_entities_are_not_linked_by_their_values():
    ids = np.random.default_rng(0).choice(10**5, 50, replace=False)
    tables = make_frames(card={"card_id": ids, "owneruserid": cycle_values([1, 2], 50)}, loan={"loan_id": ids[:40]})
    assert discover_schema(tables | make_frames(users={"id": [1, 2, 3]}))[1] == {"card.owneruserid -> users"}


def test_columns_that_are_unique_by_chance_are_no_key():
    events = {"user_id": cycle_values(range(20), 100), "kind": "a", "time": cycle_values(range(100), 100)}
    assert discover_schema(make_frames(events=events))[0] == {"events": ""}


def test_key_suffix_needs_no_separator():
    family = {"id": range(1, 7), "fatherid": [0, 0, 1, 1, 0, 3]}
    assert discover_schema(make_frames(family=family))[1] == {"family.fatherid -> family"}
    assert list(map(is_identifier_name, ["famid", "amount_paid", "lipid"])) == [True, False, False]


def query_means(query):
    return prmdb.open("model.yaml").query(query, summary=True)["mean"].tolist()


def test_dangling_values_and_sentinels_become_null(write_csv_files):
    plane_ids = [9, 0, 0, 0, *[1, 2, 2] * 4]
    db = write_csv_files(plane="id\n1\n2\n", flight="plane_id\n" + "".join(f"{key}\n" for key in plane_ids))
    notes = prmdb.init(db).attrs["notes"]
    assert "The reference Flight.plane is NULL where 4 of its 16 values are not keys of plane, such as 9." in notes
    assert query_means("coalesce(Flight.plane.id, -1)") == [-1] * 4 + plane_ids[4:]


def test_reference_to_another_unique_column_is_looked_up(write_csv_files):
    db = write_csv_files(country="id,code\n1,FR\n2,DE\n", city="id,country_code\n1,DE\n2,FR\n3,DE\n")
    prmdb.init(db)
    assert query_means("City.country_code.id") == [2, 1, 2]


@pytest.mark.parametrize("orphan_count", [0, 1])
def test_link_is_implied_through_another_table(write_csv_files, orphan_count):
    enrolments = [(course, student) for course in (1, 2, 3) for student in range(20) if (course + student) % 4]
    results = [(10 * course + part, student) for course, student in enrolments for part in (1, 2)]
    results += [(11, 3)] * orphan_count
    db = write_csv_files(
        exam="id_exam,id_course\n" + "".join(f"{exam},{exam // 10}\n" for exam in (11, 12, 21, 22, 31, 32)),
        enrolment="id_course,id_student,fee\n" + "".join(f"{a},{b},{100 * a + b}\n" for a, b in enrolments),
        result="id_exam,id_student\n" + "".join(f"{exam},{student}\n" for exam, student in results),
    )
    assert "result refers to enrolment through exam." in prmdb.init(db).attrs["notes"]
    assert query_means("coalesce(Result[21, 3].enrolment.fee, 0)") == [203]
    assert query_means("count(Result.enrolment.fee)") == [2 * len(enrolments)]


def test_statement_count_does_not_grow_with_pairs_of_columns(monkeypatch):
    rng = np.random.default_rng(0)
    tables = {
        f"table{letter}": pd.DataFrame(rng.integers(1, 400, (400, 12)))
        .add_prefix("x")
        .assign(id=range(1, 401), tablea_id=rng.integers(1, 401, 400))
        for letter in "bcdefghi"
    } | make_frames(tablea={"id": range(1, 401)})
    statements, execute = [], Database.execute
    monkeypatch.setattr(Database, "execute", lambda self, query: statements.append(query) or execute(self, query))
    assert discover_schema(tables)[1] == {f"table{letter}.tablea_id -> tablea" for letter in "bcdefghi"}
    assert len(statements) < 10 * len(tables)


@needs_data
def test_chinook_without_declarations_gives_the_declared_links():
    with closing(sqlite3.connect(f"{(DATA / 'chinook' / 'Chinook_Sqlite.sqlite').as_uri()}?mode=ro", uri=True)) as db:
        names = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        tables = {name: pd.read_sql(f"SELECT * FROM {name}", db) for name in names}
        declared = {
            f"{name}.{row[3]} -> {row[2]}" for name in names for row in db.execute(f"PRAGMA foreign_key_list({name})")
        }
    assert discover_schema(tables)[1] == declared


@needs_data
def test_oulad():
    course, enrolment = "code_module,code_presentation", "code_module,code_presentation,id_student"
    keys, links = discover_schema(DATA / "oulad")
    assert keys == {
        "assessments": "id_assessment",
        "courses": course,
        "studentAssessment": "id_assessment,id_student",
        "studentInfo": enrolment,
        "studentRegistration": enrolment,
    }
    assert links == {
        *(f"{table}.{course} -> courses" for table in ("assessments", "studentInfo", "studentRegistration")),
        *(f"{table}.{enrolment} -> studentInfo" for table in ("studentAssessment", "studentRegistration")),
        "studentAssessment.id_assessment -> assessments",
    }


def test_copy_of_the_own_key_is_no_reference():
    keys = [f"p{index}x" for index in range(40)]
    tables = make_frames(person={"person_id": keys, "web_id": ["other", *keys[1:]], "spouse_id": keys[::-1]})
    assert discover_schema(tables)[1] == {"person.spouse_id -> person"}


@pytest.mark.parametrize(("name", "expected_key"), [("respondent", "respondent"), ("day", ""), ("age", "")])
def test_first_column_that_numbers_the_rows_is_the_key(name, expected_key):
    tables = make_frames(survey={name: cycle_values(range(1, 41), 40), "answer": cycle_values(["yes", "no"], 40)})
    assert discover_schema(tables)[0] == {"survey": expected_key}
