"""Report contents and option validation."""

import pandas as pd
import pytest
from pytest import approx

import prmdb
from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.serialization import write_case
from prmdb.report import posteriors
from prmdb_cli.main import run
from report.school import SCHOOL, read_distributions, read_report_data, write_and_open_model


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "school.html"


@pytest.mark.parametrize("executor", ["numpy", "duckdb"])
def test_report_includes_every_attribute_of_every_row(tmp_path, output_path, executor):
    text = "classes: {Day: {rows: [{id: a, wet: true}, {id: b}], attributes: {rain: {p: 0.2}, wet: {p: 0.1 + 0.8 * rain::INT}}}}"  # noqa: E501
    summary = write_and_open_model(tmp_path, text).report(output_path, executor=executor)
    assert summary.to_numpy().tolist() == [["class graph", 1], ["posteriors", 4]]
    probabilities = {name[1:]: distribution["true"] for name, distribution in read_distributions(output_path).items()}
    assert probabilities == approx(
        {("a", "rain"): 9 / 13, ("a", "wet"): 1, ("b", "rain"): 0.2, ("b", "wet"): 0.26}, abs=1e-6
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_random_model_report_matches_query(family, tmp_path, output_path):
    model = prmdb.open(write_case(CaseGenerator("report", FAMILIES[family]).case, tmp_path))
    model.report(output_path)
    reported = read_distributions(output_path)
    queried = model.query(dict.fromkeys(f'"{name}"."{attribute}"' for name, _, attribute in reported).keys())
    expected = {(row.variable, row.state): row.probability for row in queried.itertuples() if row.probability}
    result = {
        (f'"{name}"[{key}]."{attribute}"', state): probability
        for (name, key, attribute), distribution in reported.items()
        for state, probability in distribution.items()
        if probability
    }
    assert result == approx(expected, abs=1e-6)


def test_query_option_replaces_default_posteriors(tmp_path, output_path):
    write_and_open_model(tmp_path).report(output_path, query=["Student.smart", "Exam[3].passed"], where="id < 3", top=1)
    assert list(read_distributions(output_path)) == [("Student", "2", "smart"), ("", "", "Exam[3].passed")]
    assert read_report_data(output_path)["tables"][0]["labels"] == ["Zoë"]


def test_numeric_key_rows_list_their_targets(tmp_path, output_path):
    text = SCHOOL.replace("{id: 1, name: Bob}", "{id: 1}")
    write_and_open_model(tmp_path, text).report(output_path)
    students, exams = read_report_data(output_path)["tables"]
    assert (students["labels"], students["references"]) == ([None, "Zoë", "Ann"], [])
    assert exams["references"] == [{"name": "student", "codes": [0, 1, 2], "labels": ["1", "Zoë", "Ann"]}]


def test_row_filter_is_stated_under_the_title(tmp_path, output_path):
    write_and_open_model(tmp_path).report(output_path, query="Student.smart", where="id < 3", top=1)
    header = " ".join(output_path.read_text(encoding="utf-8").partition("</header>")[0].split())
    assert "the top 1 by mean of the rows where <code>id &lt; 3</code>. Student: 1 of 3 rows." in header


def test_scenario_chart_shares_the_simulation_baseline(tmp_path, output_path):
    # The scenario is rare, so the run that includes it draws more than the requested worlds.
    lines = [("rare", "Student", 1, "smart", True)]
    scenarios = pd.DataFrame(lines, columns=["scenario", "class", "key", "attribute", "value"])
    sql = "SELECT sum(passes) AS n FROM Student"
    write_and_open_model(tmp_path).report(output_path, simulate=sql, scenarios=scenarios, worlds=500)
    histogram, changes = (chart["records"] for chart in read_report_data(output_path)["charts"])
    baselines = {record["outcome"]: record["baseline"] for record in changes}
    assert baselines == {f"n = {record['value']}": record["probability"] for record in histogram}


def test_evidence_is_used_and_stated(tmp_path, output_path):
    write_and_open_model(tmp_path).report(output_path, given="Exam[3].passed")
    assert read_distributions(output_path)["Student", "3", "smart"]["true"] == approx(6 / 11, abs=1e-6)
    assert "given <code>Exam[3].passed</code>" in output_path.read_text(encoding="utf-8")


def test_a_generic_instance_is_shown_once_it_is_named(tmp_path, output_path):
    rain = "{p: CASE WHEN yesterday.rain THEN 0.7 ELSE 0.1 END}"
    model = write_and_open_model(
        tmp_path, f"classes: {{Day: {{references: {{yesterday: {{to: Day}}}}, attributes: {{rain: {rain}}}}}}}"
    )
    assert "new='x=Class'" in model.report(output_path).attrs["notes"][0]
    model.report(output_path, new="today=Day")
    assert read_distributions(output_path) == {("", "", "today.rain"): approx({"false": 0.75, "true": 0.25}, abs=2e-6)}


def test_uncertain_subclass_shows_membership_probability(tmp_path, output_path):
    write_and_open_model(tmp_path, SCHOOL + "  Star: {extends: Student, where: smart}").report(output_path)
    assert read_distributions(output_path)["Star", "2", "being a Star"]["true"] == approx(6 / 11, abs=1e-6)


def test_rounding_never_yields_zero_or_one(tmp_path, output_path):
    write_and_open_model(
        tmp_path, "classes: {A: {rows: [{id: 1}], attributes: {rare: {p: 1e-9}, never: {p: 0}}}}"
    ).report(output_path)
    assert list(read_distributions(output_path).values()) == [{"false": 0.999999, "true": 0.000001}, {"false": 1}]


def test_report_is_deterministic_and_overwrites_generated_file(tmp_path, output_path):
    model = write_and_open_model(tmp_path)
    model.report(output_path, method="sample")
    first = output_path.read_bytes()
    model.report(output_path, title="Another")
    model.report(output_path, method="sample")
    assert output_path.read_bytes() == first


@pytest.mark.parametrize("name", ["notes.html", "logo.svg"])
def test_user_file_is_not_overwritten(tmp_path, name):
    (path := tmp_path / name).write_text("<svg>mine</svg>")
    with pytest.raises(prmdb.QuestionError, match="unedited output"):
        write_and_open_model(tmp_path).report(path)
    assert path.read_text() == "<svg>mine</svg>"


def test_failure_preserves_previous_report(tmp_path, output_path):
    model = write_and_open_model(tmp_path)
    model.report(output_path)
    before = output_path.read_bytes()
    with pytest.raises(prmdb.PrmdbError):
        model.report(output_path, simulate="SELECT nothing FROM Student")
    assert output_path.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("a.pdf", {}, r"expected the suffix \.html"),
        ("absent/a.html", {}, "no such directory"),
        ("a.svg", {"query": "Student.smart"}, "class graph alone"),
        ("a.html", {"target": "Student.smart"}, "requires `whatif`"),
        ("a.html", {"scenarios": pd.DataFrame()}, "requires `simulate`"),
        ("a.html", {"from_": 3}, "from_: this option requires `backtest`"),
        ("a.html", {"top": 3}, "requires `query`"),
        ("a.html", {"query": "Student.smart", "top": 0}, "whole number"),
        ("a.html", {"query": "Student.smrt"}, "did you mean smart"),
        ("a.html", {"simulate": "DROP TABLE x"}, "not a query"),
        ("a.html", {"simulate": "SELECT 1", "worlds": 0}, "whole number"),
        ("a.html", {"titel": "x"}, "no such option"),
    ],
)
def test_invalid_options_are_refused(tmp_path, name, keywords, message):
    with pytest.raises(prmdb.QuestionError, match=message):
        write_and_open_model(tmp_path).report(tmp_path / name, **keywords)
    assert not (tmp_path / name).exists()


def test_oversized_report_is_refused_before_inference(tmp_path, output_path, monkeypatch):
    model = write_and_open_model(
        tmp_path, "classes: {A: {sql: SELECT range AS id FROM range(5000001), attributes: {x: {p: 0.5}}}}"
    )
    with monkeypatch.context() as patch, pytest.raises(prmdb.RefusedError, match="10,000,002 probabilities"):
        patch.delattr(posteriors, "solve_marginals")
        model.report(output_path)
    model.report(output_path, query="A.x", where="id < 2")
    assert len(read_distributions(output_path)) == 2


def test_observed_row_counts_once_toward_size_limit(tmp_path, output_path, monkeypatch):
    die = "{states: {from: 0, to: 9}, p: {weights: 1 + state}}"
    rows = "SELECT range AS id, nullif(range, 0) AS x FROM range(10)"
    model = write_and_open_model(tmp_path, f"classes: {{A: {{sql: '{rows}', attributes: {{x: {die}}}}}}}")
    monkeypatch.setattr(posteriors, "MAX_PROBABILITIES", 19)
    model.report(output_path)
    assert [len(distribution) for distribution in read_distributions(output_path).values()] == [10] + [1] * 9
    monkeypatch.setattr(posteriors, "MAX_PROBABILITIES", 18)
    with pytest.raises(prmdb.RefusedError, match="19 probabilities"):
        model.report(output_path)


def test_report_command_writes_all_sections(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_and_open_model(tmp_path)
    (tmp_path / "plans.csv").write_text("scenario,class,key,attribute,value\npass,Exam,3,passed,true\n")
    (tmp_path / "all_passes.sql").write_text("SELECT sum(passes) AS n FROM Student")
    line = "report school.yaml --out r.html --whatif plans.csv --target Student.smart --simulate all_passes.sql"
    assert run([*line.split(), "--scenarios", "plans.csv", "--worlds", "1000", "--format", "csv"]) == 0
    assert capsys.readouterr().out == "section,items\nclass graph,2\nposteriors,9\nwhat if,3\nsimulation,4\n"
    charts = read_report_data(tmp_path / "r.html")["charts"]
    assert [(chart["chart_type"], chart["title"]) for chart in charts] == [
        ("changes", "What each scenario changes"),
        ("histogram", "All passes"),
        ("changes", "All passes: what each scenario changes"),
    ]
    assert charts[0]["records"][0]["delta"] == approx(6 / 11 - 0.4)
