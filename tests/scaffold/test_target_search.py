"""`init --target` on generated databases whose structure is known."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import prmdb
from oracle.runner import get_seeds
from prmdb.scaffold.outline import infer_outlines
from prmdb.scaffold.prediction import search
from prmdb.scaffold.prediction.extraction import RowSample
from prmdb.scaffold.prediction.operands import OperandFinder, TableColumn
from prmdb.scaffold.prediction.paths import SchemaGraph
from prmdb.scaffold.prediction.required import evaluate_required
from prmdb.scaffold.prediction.target import resolve_target
from prmdb.scaffold.profiles import profile_table
from prmdb.source.open_source import open_source

MEMBER_COUNT, BRANCH_COUNT, BOOK_COUNT, LOAN_COUNT = 900, 30, 40, 3_000


def generate_library(generator):
    """Return tables of independent noise: members of branches in towns, who borrow books."""
    due = np.datetime64("2026-01-01") + generator.integers(300, size=LOAN_COUNT)
    return {
        "town": pd.DataFrame({"id": range(10), "altitude": generator.normal(size=10)}),
        "branch": pd.DataFrame({"id": range(BRANCH_COUNT), "town_id": np.arange(BRANCH_COUNT) % 10}),
        "book": pd.DataFrame({"id": range(BOOK_COUNT), "genre": np.resize(["crime", "poetry", "travel"], BOOK_COUNT)}),
        "member": pd.DataFrame(
            {
                "id": range(MEMBER_COUNT),
                "branch_id": generator.integers(BRANCH_COUNT, size=MEMBER_COUNT),
                "age": generator.uniform(18, 80, MEMBER_COUNT),
                "plan": generator.choice(["basic", "family", "student"], MEMBER_COUNT),
            }
        ),
        "loan": pd.DataFrame(
            {
                "id": range(LOAN_COUNT),
                "member_id": generator.integers(MEMBER_COUNT, size=LOAN_COUNT),
                "book_id": generator.integers(BOOK_COUNT, size=LOAN_COUNT),
                "returned": due + generator.integers(-10, 11, size=LOAN_COUNT),
                "due": due,
            }
        ),
    }


def aggregate_loans(tables, values, function):
    return values.groupby(tables["loan"].member_id).agg(function).reindex(range(MEMBER_COUNT)).fillna(0).to_numpy()


def list_parents(tables, **options):
    return prmdb.init(tables, target="member.outcome", **options).parent.tolist()


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(2))
def test_planted_parents_are_recovered(seed):
    generator = np.random.default_rng(seed)
    tables = generate_library(generator)
    member, loan = tables["member"], tables["loan"]
    member["outcome"] = (
        0.3 * aggregate_loans(tables, (loan.returned - loan.due).dt.days, "mean")
        + aggregate_loans(tables, loan.book_id % 3 == 1, "sum")
        + ((member.age - 49) / 20) ** 2
        + generator.normal(size=BRANCH_COUNT)[member.branch_id]
        + generator.normal(size=MEMBER_COUNT)
    )
    assert sorted(list_parents(tables)) == [
        "age",
        "avg(epoch(loan.returned) - epoch(loan.due))",
        "branch",
        "count_if(loan.book.genre = 'poetry')",
    ]


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(1))
def test_noise_gets_no_parent(seed):
    generator = np.random.default_rng(seed)
    tables = generate_library(generator)
    tables["member"]["outcome"] = generator.choice(["a", "b", "c"][: 2 + seed % 2], MEMBER_COUNT)
    summary = prmdb.init(tables, target="member.outcome")
    assert summary.empty
    assert "it has no parent" in summary.attrs["notes"][0]
    assert not any(note.startswith("Left out") for note in summary.attrs["notes"])
    prmdb.open("model.yaml", tables).learn("fitted.yaml")


def test_model_computes_the_values_of_every_candidate(create_database):
    database = create_database("""
        CREATE TABLE "order group" (site VARCHAR, id INT, "unit price" UTINYINT, since TIMESTAMP,
            PRIMARY KEY (site, id));
        CREATE TABLE customer (id INT PRIMARY KEY, site VARCHAR, group_id INT, "list price" DECIMAL(5, 2), joined DATE,
            y BOOLEAN, FOREIGN KEY (site, group_id) REFERENCES "order group" (site, id));
        CREATE TABLE card (customer_id INT PRIMARY KEY REFERENCES customer (id), "select" VARCHAR);
        CREATE TABLE visit (id INT PRIMARY KEY, customer_id INT REFERENCES customer (id), day DATE, kind VARCHAR,
            spent DOUBLE);
        INSERT INTO "order group" SELECT ['n', 's'][1 + i % 2], i // 2, 7 * i, TIMESTAMP '2026-01-01' + to_hours(i * 31)
            FROM range(4) t(i);
        INSERT INTO customer SELECT i, ['n', 's'][1 + i % 2], nullif(i % 3, 2), i * 1.25, DATE '2026-01-01' + i::INT,
            nullif(i % 4, 3) = 0 FROM range(12) t(i);
        INSERT INTO card SELECT i, ['x', 'y'][1 + i % 2] FROM range(5) t(i);
        INSERT INTO visit SELECT i, nullif(i % 9, 8), DATE '2026-02-01' + i::INT, ['it''s', 'b', NULL][1 + i % 4],
            nullif(i % 7, 0) / 10 FROM range(30) t(i);
    """)
    with open_source(database) as source:
        profiles = {name: profile_table(source.database, source.get_table(name)) for name in source.list_table_names()}
        outlines = infer_outlines(source.database, profiles)
        target, graph = resolve_target("customer.y", outlines), SchemaGraph(outlines, "customer")
        finder = OperandFinder(source.database, graph, {TableColumn("customer", "y")})
        candidates, _ = search.list_candidates(source.database, graph, finder, set())
        # Compiling is slow, and the longer paths repeat the same patterns.
        candidates = [item for index, item in enumerate(candidates) if len(item.range_path) < 2 or index % 4 == 0]
        sample = RowSample(source.database, graph, target, 100)
        compiled = evaluate_required(source, graph, target, sample, [candidate.text for candidate in candidates])
        searched = sample.evaluate_candidates(candidates)
    assert max(len(candidate.range_path) for candidate in candidates) == 3
    for candidate, actual, (compiled_candidate, expected) in zip(candidates, searched, compiled, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12, err_msg=candidate.text)
        assert candidate.is_categorical == compiled_candidate.is_categorical, candidate.text


def test_model_predicts_unlabelled_rows(run_command):
    generator = np.random.default_rng(0)
    tables = generate_library(generator)
    member = tables["member"]
    loan_counts = aggregate_loans(tables, tables["loan"].id, "count")
    member["outcome"] = pd.Series(np.where(loan_counts >= 4, "stays", "leaves")).where(member.id >= 20, "NA")
    Path("data").mkdir()
    for name in ("member", "loan"):
        tables[name].to_csv(f"data/{name}.csv", index=False)
    exit_code, output = run_command("init", "--db", "data", "--target", "Member.Outcome", "--ban", "age")
    assert exit_code == 0
    assert "count(loan)" in output
    assert "nearly perfect" in output
    prmdb.open("model.yaml").learn("fitted.yaml")
    predictions = prmdb.open("fitted.yaml").predict("Member.outcome").sort_values("id")
    np.testing.assert_allclose(predictions.outcome_stays, loan_counts[:20] >= 4, atol=0.05)


def test_rows_are_weighted_by_frequency(write_csv_files):
    database = write_csv_files(people="hair,eye,freq\ndark,brown,900\ndark,blue,100\nfair,brown,200\nfair,blue,800\n")
    assert prmdb.init(database, target="eye").parent.tolist() == ["hair"]


def test_rare_state_is_oversampled(monkeypatch):
    monkeypatch.setattr(search, "_MAX_SAMPLE_ROWS", 1_000)
    member = pd.DataFrame({"age": np.random.default_rng(0).normal(size=50_000), "outcome": np.arange(50_000) < 50})
    member["age"] += 2 * member.outcome
    summary = prmdb.init({"member": member}, target="outcome")
    assert summary.parent.tolist() == ["age"]
    assert "rare states oversampled" in summary.attrs["notes"][0]


@pytest.fixture
def members():
    generator = np.random.default_rng(0)
    member = generate_library(generator)["member"].head(300).drop(columns="branch_id")
    return member.assign(outcome=generator.logistic(size=300) < (member.age - 49) / 10)


def test_required_parents_come_first(members):
    parents = list_parents({"member": members}, require=["member.plan", "length(plan) * 2"])
    assert parents == ["plan", "length(plan) * 2", "age"]


@pytest.mark.parametrize(
    ("ban", "expected"),
    [
        ("visit", []),
        ("visit.minutes", []),
        ("AVG( visit.minutes )", ["sum(visit.minutes)"]),
        ("plan", ["avg(visit.minutes)"]),
    ],
)
def test_banned_parent_is_not_selected(members, ban, expected):
    visits = pd.DataFrame({"member_id": np.repeat(members.id, 2), "minutes": np.repeat(members.pop("age"), 2)})
    visits["minutes"] += np.resize([1, -1], 600) * np.repeat(np.random.default_rng(1).uniform(0, 60, 300), 2)
    assert list_parents({"member": members, "visit": visits.reset_index(drop=True)}, ban=ban) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "member.outcom"}, "did you mean member.outcome"),
        ({"target": "member.id"}, "member.id is the table's key"),
        ({"target": "member.constant"}, "has the same value in all 300 rows"),
        ({"target": "member.blank"}, "is NULL in every row"),
        ({"target": "member.remark"}, "is free text"),
        ({"target": "member.joined"}, "must be a boolean, a number or a text"),
        ({"target": "member.infinite"}, "infinite or NaN"),
        ({"target": "outcome", "require": "agee"}, "did you mean age"),
        ({"target": "outcome", "require": "NOT outcome"}, "reads the target itself"),
        ({"target": "outcome", "require": "age / 2", "ban": "age"}, "reads what is banned"),
        ({"target": "outcome", "ban": "member.agee"}, "did you mean member.age"),
        ({"target": "outcome", "template": "items"}, "a template has outcomes of its own"),
        ({"ban": "age"}, "applies only to the parents of a target"),
    ],
)
def test_invalid_request_is_rejected(members, options, message):
    members = members.assign(
        constant=1,
        blank=np.nan,
        remark=[f"remark {index // 2}" for index in members.id],
        joined=pd.to_datetime(members.id % 50, unit="D"),
        infinite=members.age.where(members.id > 0, np.inf),
    )
    with pytest.raises(prmdb.PrmdbError, match=message):
        prmdb.init({"member": members}, **options)
    assert not Path("model.yaml").exists()
