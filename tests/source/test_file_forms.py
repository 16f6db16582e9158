"""Encodings, dates, ragged rows, workbooks and tables of many files: each gives the clean file's rows."""

import gzip
from datetime import date, datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import python_calamine
import xlsxwriter

import prmdb
from prmdb.output import workbook
from prmdb.output.result import Result
from prmdb.source.csv import raw_table
from prmdb.source.csv.ambiguity import check_unambiguous
from prmdb.source.notes import collect_source_notes
from prmdb.source.open_source import open_source
from prmdb.source.text_files import resolve_encoding
from prmdb_sql import build

MODEL = "classes: {Game: {table: game, attributes: {won: {p: 0.25}}}}"
SCENARIOS = [["scenario", "action", "class", "key", "attribute", "value"], ["é", "observe", "Game", 2, "won", True]]


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[0, 2**18], ids=["separate scans", "one scan"])
def either_scan(request, monkeypatch):
    monkeypatch.setattr(raw_table, "_MIN_BYTES_FOR_SEPARATE_SCAN", request.param)


def write_files(contents):
    for name, content in contents.items():
        (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_sheets(path, sheets, first_cell=(0, 0)):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows, first_cell[0]):
                sheet.write_row(index, first_cell[1], row)


def load_tables(db, **options):
    """Return the column names and then the rows of each listed table."""
    with open_source(db, **options) as source:
        tables = list(map(source.get_table, source.list_table_names()))
        check_unambiguous(tables)
        return {
            table.name: [tuple(table.columns), *source.database.fetch_rows(build.select({}, table.relation, star=True))]
            for table in tables
        }


def load_text(content, **options):
    write_files({"game.csv": content})
    return load_tables("game.csv", **options)["game"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_short_western_text_is_decoded(encoding):
    for word in ["é", "£5", "ü", "½", "°C", "€ 3", "Straße", "a–b", "\u00a0J Höller", "ÉCOLE", "São"]:
        for text in (f"a\n{word}", f"id,name\r\n1,{word}\r\n"):
            (path := Path("a.csv")).write_bytes(text.encode(encoding))
            assert path.read_bytes().decode(resolve_encoding(path, None)) == text
    assert load_text("id,name\n1,Köln\n".encode(encoding)) == [("id", "name"), (1, "Köln")]


def test_valid_utf8_is_never_misread():
    for text in ["Ã©", "東京", "😀", "é\x01\x02", "é\0\0\0", "\x1b[0mé", "+AGE-é", "# coding: cp1252\né", "%PDF-é"]:
        (path := Path("a.csv")).write_bytes(text.encode())
        assert path.read_bytes().decode(resolve_encoding(path, None)) == text


def test_encoding_is_detected_late_and_can_be_overridden():
    with collect_source_notes() as notes:
        assert load_text(b"a,b\n" + (b"1," + b"x" * 999 + b"\n") * 1100 + b"2,\xa3\n")[-1] == (2, "£")
    assert notes == ["Read game.csv as Windows-1252. `encoding` overrides that."]
    assert load_text("a,b\n1,Омск\n".encode("cp1251"), encoding="windows-1251")[1] == (1, "Омск")
    assert load_text("\ufeffa,b\n1,x\n".encode("utf-16-be"), encoding="utf-16-be") == [("a", "b"), (1, "x")]
    with pytest.raises(prmdb.QuestionError, match="'hex' is not a text encoding"):
        load_text("a\n1\n", encoding="hex")


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", ["25/12/99", "03/01/00"], [date(1999, 12, 25), date(2000, 1, 3)]),
        ("x", ["12/25/65", "1/3/2014"], [date(1965, 12, 25), date(2014, 1, 3)]),
        ("x", ["25/04/2021"] * 150 + ["03.04.21"], [date(2021, 4, 25)] * 150 + [date(2021, 4, 3)]),
        ("x", ["3-Apr-21", "2021-04-05", "44311"], [date(2021, 4, 3), date(2021, 4, 5), date(2021, 4, 25)]),
        ("x", ["25/04/21 15:30", "03/05/21"], [datetime(2021, 4, 25, 15, 30), datetime(2021, 5, 3)]),
        ("MatchDate", ["44311", "NA"], [date(2021, 4, 25), None]),
        ("due_date", ["44311.75"], [datetime(2021, 4, 25, 18)]),
        ("salary", ["44311"], [44311]),
        ("update", ["44311"], [44311]),
        ("date", ["44311", "12"], [44311, 12]),
        ("x", ["1.2.10", "20-45-11"], ["1.2.10", "20-45-11"]),
    ],
    ids=lambda value: str(value[-1]),
)
def test_two_digit_years_and_serials(name, cells, expected):
    assert [row[1] for row in load_text(f"id,{name}\n" + "".join(f"1,{cell}\n" for cell in cells))[1:]] == expected


def test_ragged_rows_and_irregular_header_are_read_with_notes():
    with collect_source_notes() as notes:
        rows = load_text("id,a,LB,,LB,b,\n1,x,2,,2,7,,,,\n\n,,,,,,\n2,y\n3\n4,z,5,9,,8,\n")
    assert rows == [
        ("id", "a", "LB", "column3", "LB_2", "b"),
        (1, "x", 2, None, 2, 7),
        (2, "y", None, None, None, None),
        (3, None, None, None, None, None),
        (4, "z", 5, 9, None, 8),
    ]
    assert (
        "2 rows have fewer cells than the header, and the missing cells are NULL. The first is at game.csv:5." in notes
    )
    assert "1 row has more cells than the header, and the extra cells are empty. The first is at game.csv:2." in notes


def test_notes_reach_cli_and_api(run_command):
    write_files({"model.yaml": MODEL, "game.csv": "id,name,won\n1,Омск,true\n2,b\n".encode("cp1251")})
    code, output = run_command("query", "model.yaml", "Game[1].name", "--db", "game.csv", "--encoding", "cp1251")
    assert (code, "Омск" in output, output.count("1 row has fewer cells")) == (0, True, 1)
    assert "1 row has fewer cells" in prmdb.open("model.yaml", "game.csv").check().attrs["notes"][0]


def test_header_without_rows_suits_any_query():
    model = "classes: {Game: {sql: 'SELECT id, won FROM game WHERE goals > 3', attributes: {won: {p: 0.25}}}}"
    write_files({"model.yaml": model, "game.csv": "id,goals,won\n"})
    result = prmdb.open("model.yaml", "game.csv").query("count_if(Game.won)")
    assert (result.state.tolist(), result.probability.tolist()) == (["0"], [1])


def test_workbook_has_a_table_for_each_sheet():
    rows = [["Results"], [], ["id", "day", "code", "score", "won"], [1, date(2021, 4, 3), "007", 1.234, True], []]
    rows += [["2", "25/04/2021", 12, "NA", None], [3, 44311, "x\ny", 0.1 + 0.2, False]]
    write_sheets("league.xlsx", {"game": rows, "team": [["name"], ["Köln"]], "Sheet3": []}, first_cell=(1, 1))
    assert load_tables("league.xlsx") == {
        "game": [
            ("id", "day", "code", "score", "won"),
            (1, date(2021, 4, 3), "007", 1.234, True),
            (2, date(2021, 4, 25), "12", None, None),
            (3, date(2021, 4, 25), "x\ny", pytest.approx(0.3), False),
        ],
        "team": [("name",), ("Köln",)],
    }


def test_merged_cell_applies_to_its_rows_and_formula_gives_its_result():
    with xlsxwriter.Workbook("a.xlsx") as book:
        sheet = book.add_worksheet("part")
        sheet.merge_range("B2:C2", "Parts")
        sheet.write_row("B3", ["batch", "id"])
        sheet.merge_range("B4:B5", "x")
        sheet.write("C4", 1)
        sheet.write_formula("C5", "=C4+1", value=2)
    assert load_tables("a.xlsx") == {"part": [("batch", "id"), ("x", 1), ("x", 2)]}


def test_workbook_errors_name_sheet_and_row():
    write_sheets("a.xlsx", {"game": [["id", "n"], [1, 2], ["Total", 2]]}, first_cell=(2, 0))
    with pytest.raises(prmdb.DataError, match=r"a\.xlsx\[game\]:5: the last row"):
        load_tables("a.xlsx")
    write_files({"b.xlsx": "id\n1\n"})
    with pytest.raises(prmdb.DataError, match="the workbook cannot be read"):
        load_tables("b.xlsx")


def test_workbook_does_not_displace_csv_export():
    write_files({"game.csv": "id\n1\n"})
    write_sheets("game.xlsx", {"Sheet1": [["id"], [2]]})
    write_sheets("team.xlsx", {"Sheet1": [["id"], [3]]})
    assert load_tables(".") == {"game": [("id",), (1,)], "team": [("id",), (3,)]}


def test_scenarios_in_any_form():
    text = "\n".join(",".join(map(str, row)) for row in SCENARIOS)
    write_files({"model.yaml": MODEL, "game.csv": "id,won\n1,true\n2,\n", "plans.csv": text.encode("cp1252")})
    write_sheets("plans.xlsx", {"notes": [["draft"]], "plans": SCENARIOS})
    for scenarios in ("plans.csv", "plans.xlsx", pa.Table.from_pylist([dict(zip(*SCENARIOS, strict=True))])):
        result = prmdb.open("model.yaml", "game.csv").whatif(scenarios, "Game[2].won").query("state == 'true'")
        assert result[["scenario", "probability"]].values.tolist() == [["é", 1]]


def test_written_cells_are_never_formulas():
    texts = ["=1+1", "{=1+1}", "@a", "http://example.org", "007", "<r><t>a&b</t></r>"]
    numbers = [0.25, None, True, 10**17 + 1, float("inf"), -3]
    workbook.write_workbook(Result({"=text": texts, "number": numbers}), Path("a.xlsx"), "query")
    rows = (
        python_calamine.CalamineWorkbook.from_path("a.xlsx")
        .get_sheet_by_name("query", load_merged_cells=False)
        .to_python()
    )
    expected_numbers = ["number", 0.25, "", True, "100000000000000001", "inf", -3]
    assert list(map(list, zip(*rows, strict=True))) == [["=text", *texts], expected_numbers]


def test_workbook_output_follows_overwrite_rule(monkeypatch):
    write_files({"model.yaml": MODEL})
    write_sheets("game.xlsx", {"Sheet1": [["id", "won"], [1, None]]})
    write_sheets("mine.xlsx", {"notes": [["keep"]]})
    model = prmdb.open("model.yaml", "game.xlsx")
    with pytest.raises(prmdb.QuestionError, match="source of tables"):
        model.query("Game.won", out="game.xlsx", overwrite=True)
    with pytest.raises(prmdb.QuestionError, match="prmdb did not write"):
        model.query("Game.won", out="mine.xlsx")
    model.query("count_if(Game.won)", out="mine.xlsx", overwrite=True)
    model.query("Game.won", out="mine.xlsx")
    assert [row[2] for row in load_tables("mine.xlsx")["query"]] == pytest.approx(["probability", 0.75, 0.25])
    monkeypatch.setattr(workbook, "_MAX_ROWS", 1)
    with pytest.raises(prmdb.RefusedError, match="a sheet holds 1 rows"):
        model.query("Game.won", out="mine.xlsx")


SEASONS = {
    "data/game_9.csv": "id,day,team\n1,03/04/21,Köln\n".encode("cp1252"),
    "data/game_10.csv.gz": gzip.compress(b"Team;ID;odds;day\nb;2;1.5;25/04/2022\nc;3\n"),
}


@pytest.mark.parametrize("db", ["data", "data/game_*", "*/game_*.csv*"])
@pytest.mark.usefixtures("either_scan")
def test_series_and_glob_match_columns_by_name(db):
    write_files(SEASONS)
    rows = [(1, date(2021, 4, 3), "Köln", None), (2, date(2022, 4, 25), "b", 1.5), (3, None, "c", None)]
    assert load_tables(db) == {"game": [("id", "day", "team", "odds"), *rows]}


def test_different_tables_stay_separate():
    write_files({"a/teacher.csv": "id,name\n1,a\n", "a/student.csv": "id,name\n2,b\n"})
    write_files({"a/t_1.csv": "id,x\n1,2\n", "a/t_2.csv": "id,y\n1,2\n", "a/old/z.csv": "id\n1\n"})
    assert list(load_tables("a")) == ["student", "t_1", "t_2", "teacher"]
    with pytest.raises(prmdb.DataError, match="few columns in common"):
        load_tables("a/*.csv")
    write_files(SEASONS)
    with open_source("data") as source:
        assert list(source.get_table("game_9").columns) == ["id", "day", "team"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.usefixtures("either_scan")
def test_hive_partitions_add_columns(suffix):
    contents = [{"id": [1]}, {"n": [5], "id": [2]}] if suffix == "parquet" else ["id\n1\n", "n,id\n5,2\n"]
    names = [f"up=1/game/year=9/city=a%20b/x.{suffix}", f"up=1/game/year=10/city=__HIVE_DEFAULT_PARTITION__/x.{suffix}"]
    write_files({**dict(zip(names, contents, strict=True)), f"up=1/game/_temporary/x.{suffix}": "broken"})
    for db in ("up=1", "up=1/game", f"up=1/game/**/*.{suffix}"):
        assert load_tables(db) == {"game": [("id", "n", "year", "city"), (1, None, 9, "a b"), (2, 5, 10, None)]}


def test_spark_directory_is_one_table():
    write_files({"d/game.parquet/part-0-a.snappy.parquet": {"id": [1]}, "d/game.parquet/part-1-b.parquet": {"id": [2]}})
    write_files({"d/game.parquet/_SUCCESS": "", "d/game.parquet/.part-0.crc": "x"})
    assert load_tables("d") == load_tables("d/game.parquet") == {"game": [("id",), (1,), (2,)]}
    write_files({"d/game.parquet/_delta_log/0.json": "{}"})
    with pytest.raises(prmdb.DataError, match="deleted rows"):
        load_tables("d")


@pytest.mark.parametrize("db", ["data", "data/game/*/*.csv"])
def test_status_and_overwrite_rule_know_all_files(db):
    write_files({"model.yaml": f"database: {db}\n{MODEL}", "data/game/year=1/a.csv": "id,won\n1,\n"})
    (model := prmdb.open("model.yaml")).infer()
    assert model.status().status.tolist() == ["current"]
    for out, message in (("a.csv", "overwrite a source"), ("new.csv", "would be read as rows")):
        with pytest.raises(prmdb.QuestionError, match=message):
            model.query("Game.won", out=f"data/game/year=1/{out}", overwrite=True)
    write_files({"data/game/year=2/a.csv": "id,won\n2,\n"})
    with pytest.raises(prmdb.StaleError, match="from 1 to 2"):
        model.status()


def test_polars_frames_and_arrow_tables():
    import polars

    frame = polars.DataFrame({"id": [1, 2], "x": [1.5, float("nan")], "level": ["low", "high"]})
    frame = frame.cast({"level": polars.Enum(["low", "mid", "high"])})
    for table in (frame, frame.to_arrow()):
        assert load_tables({"t": table})["t"] == [("id", "x", "level"), (1, 1.5, "low"), (2, None, "high")]
        with open_source({"t": table}) as source:
            assert source.get_table("t").columns["level"] == "ENUM('low', 'mid', 'high')"
    for table in (frame.lazy(), frame.to_arrow().to_reader()):
        with pytest.raises(prmdb.DataError, match=r"collect\(\)"):
            load_tables({"t": table})


def test_pandas_intervals_are_ordered_labels():
    frame = pd.DataFrame({"cut": pd.cut([7, 50, 99], [5, 10, 90]), "range": pd.interval_range(0, 3)})
    assert load_tables({"t": frame})["t"][1:] == [("(5, 10]", "(0, 1]"), ("(10, 90]", "(1, 2]"), (None, "(2, 3]")]
    with open_source({"t": frame}) as source:
        assert source.get_table("t").columns["cut"] == "ENUM('(5, 10]', '(10, 90]')"
    assert isinstance(frame["range"].dtype, pd.IntervalDtype)


def test_browser_downloads_are_one_table_without_copies():
    header, first, second, third = "day,team\n", "2021-04-03,a\n", "2022-04-03,b\n", "2022-04-10,c\n"
    write_files({"E0.csv": header + first, "E0 (1).csv": header + second, "E0 (2).csv": header + second + third})
    write_files({"E0 (10).csv": header + first})
    with collect_source_notes() as notes:
        assert {name: [row[1] for row in rows[1:]] for name, rows in load_tables(".").items()} == {"E0": list("abc")}
    assert "E0 (1).csv is left out of the table E0, as a copy of E0 (2).csv." in notes
    with open_source(".") as source:
        assert source.database.fetch_rows(build.select({}, source.get_table("E0.csv").relation, star=True)) == [
            (date(2021, 4, 3), "a")
        ]


def test_edited_copy_never_repeats_rows():
    write_files({"game.csv": "id,n\n1,5\n2,6\n", "game (1).csv": "id,n\n1,5\n2,7\n"})
    assert load_tables(".")["game"] == [("id", "n"), (1, 5), (2, 6)]
    with pytest.raises(prmdb.DataError, match=r"another version of game\.csv"):
        load_tables("game*.csv")


def test_glob_reads_one_format_of_each_file():
    write_files({"g_1.csv": "id\n1\n", "g_1.csv.gz": gzip.compress(b"id\n1\n"), "g_2.csv": "id\n1\n"})
    write_sheets("g_2.xlsx", {"Sheet1": [["id"], [1]]})
    assert load_tables("g_*") == {"g": [("id",), (1,), (1,)]}


def test_numeric_cells_keep_their_value_beside_text_and_errors():
    rows = [["id", "x", "y"], [1, 1.234, 0.5], [2, "1,5", "#DIV/0!"], [3, "1.234,5", "#VALUE!"]]
    write_sheets("a.xlsx", {"t": rows})
    assert load_tables("a.xlsx")["t"][1:] == [(1, 1.234, 0.5), (2, 1.5, None), (3, 1234.5, None)]


@pytest.mark.usefixtures("either_scan")
def test_each_file_keeps_its_decimal_mark():
    write_files({"g_1.csv": "id,x,y\n1,1.234,0.5\n", "g_2.csv": "id;x;y\n2;1,5;1.500\n"})
    assert load_tables(".")["g"][1:] == [(1, 1.234, 0.5), (2, 1.5, 1500)]
    write_files({"g_1.csv": "id,x\n1,900\n", "g_2.csv": "id;x\n2;1.500\n"})
    with pytest.raises(prmdb.DataError, match=r"1\.500, which may mean"):
        load_tables(".")


def test_partition_labels_stay_distinct():
    write_files({"g/version=1.1/a.parquet": {"id": [1]}, "g/version=1.10/a.parquet": {"id": [2]}})
    assert load_tables("g")["g"][1:] == [(1, "1.1"), (2, "1.10")]


def test_one_extra_empty_cell_is_counted():
    with collect_source_notes() as notes:
        assert load_text("id,x\n1,\n2,3,\n") == [("id", "x"), (1, None), (2, 3)]
    assert notes == ["1 row has more cells than the header, and the extra cells are empty. The first is at game.csv:3."]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,19.04.1998\nc,d,26.04.1998\n", r"csv:1: this should be the header"),
        ("a,b,2,0\nc,d,3,0\ne,f,1,1\n", r"csv:1: this should be the header"),
        ("season,id,x\n1,1,2\n2,id,x\n2,2,3\n", r"csv:3: the header is repeated"),
        ("\ufeffid,x\n1,2\n\ufeffid,x\n2,3\n", r"csv:3: the header is repeated"),
    ],
)
def test_missing_or_repeated_header_is_refused(content, message):
    with pytest.raises(prmdb.DataError, match=message):
        load_text(content)


@pytest.mark.parametrize("names", ["1,2,3", "2021,2020,2019", "2021-04-03,2021-04-10,2021-04-17"])
def test_numbers_and_dates_can_name_columns(names):
    assert load_text(f"name,{names}\na,1,1,1\nb,5,5,5\n")[0] == ("name", *names.split(","))


@pytest.mark.parametrize(
    "game_class",
    [
        "table: game, attributes: {won: {p: month(day) / 13 + year(day + INTERVAL 1 DAY) * goals}}",
        "sql: 'SELECT id, month(day) AS m, sum(goals) OVER () AS n FROM game', attributes: {won: {p: m / n}}",
    ],
)
def test_header_without_rows_suits_date_functions(game_class):
    write_files({"model.yaml": f"classes: {{Game: {{{game_class}}}}}", "game.csv": "id,day,goals\n"})
    assert prmdb.open("model.yaml", "game.csv").query("count_if(Game.won)").state.tolist() == ["0"]


def test_init_stores_encoding():
    write_files({"game.csv": "id,city\n1,Омск\n2,Омск\n3,Тула\n4,Тула\n".encode("cp1251")})
    prmdb.init("game.csv", encoding="windows-1251")
    assert prmdb.open("model.yaml").query("Game[1].city").query("probability == 1").state.tolist() == ["Омск"]
    with pytest.raises(prmdb.DataError, match="cannot be decoded"):
        prmdb.open("model.yaml", encoding="utf-8").check()
    write_files({"model.yaml": f"encoding: hex\n{MODEL}"})
    with pytest.raises(prmdb.ModelError, match="'hex' is not a text encoding"):
        prmdb.open("model.yaml")


def test_league_reads_sides_whose_columns_were_renamed():
    rows = "E0,25/04/{0},a,b,1,0,H,0\nE0,26/04/{0},b,c,2,2,D,1\nE0,27/04/{0},c,a,0,3,A,0\n"
    write_files({"E0.csv": "Div,Date,HomeTeam,AwayTeam,FTHG,FTAG,FTR,HTHG\n" + rows.format("06")})
    write_files({"E0 (1).csv": "Div,Date,HT,AT,FTHG,FTAG,FTR,HTHG\n" + rows.format("05")})
    assert "columns Div, FTR, HTHG." in " ".join(prmdb.init(".", "league").attrs["notes"])
    assert prmdb.open("model.yaml").check().set_index("class").rows[["Game", "Team"]].tolist() == [6, 3]
