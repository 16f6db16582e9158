"""The published views, built from hand-written posteriors and read with a plain DuckDB connection."""

import duckdb
import pytest
import sqlglot

from prmdb.errors import DatabaseError
from prmdb_sql import build
from prmdb_sql.database import Database
from prmdb_sql.live_publish import LivePublisher
from prmdb_sql.posterior import AttributePosterior, ClassPosterior, DenseColumns, LivePlan, SparseColumns
from prmdb_sql.publish import DuckdbPublisher, OutputSchemas
from prmdb_sql.views import deduplicate_names

RECORD = {"created_at": "2026-01-02 03:04:05", "method": "exact"}


def make_dense_attribute(name, labels, columns, sql_type="VARCHAR", declared=True, errors=""):
    is_numeric = sql_type not in ("VARCHAR", "BOOLEAN")
    stored = DenseColumns(tuple(columns.split()), tuple(errors.split()))
    return AttributePosterior(name, tuple(labels), sql_type, is_numeric, declared, stored)


def make_boolean_attribute(name, columns, **keywords):
    return make_dense_attribute(name, ["false", "true"], columns, "BOOLEAN", **keywords)


def make_class_posterior(name, sql, *attributes, keys=None, rows_of=None):
    query = sqlglot.parse_one(sql, dialect="duckdb")
    return ClassPosterior(name, query, keys or {"id": "k"}, attributes, rows_of)


@pytest.fixture
def client():
    with duckdb.connect() as connection:
        yield connection


def publish_posteriors(client, *classes, method="exact", live=False, log_evidence=None, catalog="memory"):
    with Database(client, owned=False) as database:
        log_evidence = log_evidence or build.literal(-1.5)
        schemas = OutputSchemas(catalog, "posterior")
        publisher = LivePublisher(database, schemas, LivePlan({}, ())) if live else DuckdbPublisher(database, schemas)
        return publisher.publish_run(classes, method, log_evidence, RECORD)


def fetch_records(client, sql):
    result = client.execute(sql)
    return [dict(zip([column[0] for column in result.description], row, strict=True)) for row in result.fetchall()]


STUDENT = make_class_posterior(
    "Student",
    "SELECT 7 AS k, 25e-2 AS f, 75e-2 AS t, 5e-1 AS a, 0e0 AS b, 5e-1 AS c",
    make_boolean_attribute("smart", "f t"),
    make_dense_attribute("year", ["1", "2", "4"], "a b c", "BIGINT"),
)


@pytest.mark.parametrize("live", [False, True])
def test_marginals_class_and_run_views(client, live):
    views = publish_posteriors(client, STUDENT, live=live)
    counts = (None, None) if live else (5, 1)
    assert [view[:2] for view in views] == [("marginals", counts[0]), ("student", counts[1]), ("run", 1)]
    assert list(fetch_records(client, "FROM posterior.student")[0].items()) == [
        ("id", 7),
        *[("smart", True), ("smart_false", 0.25), ("smart_true", 0.75)],
        *[("year", 4), ("year_1", 0.5), ("year_2", 0), ("year_4", 0.5), ("year_mean", 2.5)],
    ]
    assert client.execute("FROM posterior.marginals").fetchall() == [
        ("Student", "7", "smart", "false", 0.25, 0, "exact"),
        ("Student", "7", "smart", "true", 0.75, 0, "exact"),
        ("Student", "7", "year", "1", 0.5, 0, "exact"),
        ("Student", "7", "year", "2", 0, 0, "exact"),
        ("Student", "7", "year", "4", 0.5, 0, "exact"),
    ]
    assert client.execute("SELECT year(created_at), log_evidence FROM posterior.run").fetchall() == [(2026, -1.5)]


@pytest.mark.parametrize("pair", [(0.0, 1.0), (1.0, 0.0), (1e-300, 1.0), (1.0, 1e-300), (0.5, 0.5), (0.125, 0.875)])
def test_zeros_and_tiny_probabilities_survive_storage(client, pair):
    publish_posteriors(
        client,
        make_class_posterior(
            "Coin", f"SELECT 1 AS k, {pair[0]:e} AS f, {pair[1]:e} AS t", make_boolean_attribute("up", "f t")
        ),
    )
    assert client.execute("SELECT up_false, up_true FROM posterior.coin").fetchone() == pair


def test_rounding_noise_does_not_break_a_tie(client):
    sql = "SELECT 1 AS k, 5e-1 + 2e-16 AS f, 5e-1 - 2e-16 AS t, 0e0 AS z"
    publish_posteriors(
        client,
        make_class_posterior(
            "Coin", sql, make_boolean_attribute("up", "f t"), make_dense_attribute("side", "abc", "f t z")
        ),
    )
    assert client.execute("SELECT up, side FROM posterior.coin").fetchone() == (True, "b")


def test_computed_states_and_the_null_state(client):
    sql = "FROM (VALUES (1, 0e0, 25e-2, 25e-2, 5e-1), (2, 0, 0, 0, 1)) t(k, a, b, c, n)"
    publish_posteriors(
        client,
        make_class_posterior(
            "Team", sql, make_dense_attribute("best", ["0.5", "1", "2", None], "a b c n", "DOUBLE", declared=False)
        ),
    )
    assert fetch_records(client, "FROM posterior.team") == [
        {"id": 1, "best": None, "best_mean": 1.5},
        {"id": 2, "best": None, "best_mean": None},
    ]
    states = client.execute("SELECT key, state FROM posterior.marginals").fetchall()
    assert states == [("1", "1"), ("1", "2"), ("1", "NULL"), ("2", "NULL")]


def test_listed_states(client):
    sql = """FROM (VALUES (1, ['2', '10', '11'], [25e-2, 75e-2, 0], [1e-2, 2e-2, 0]),
                          (2, ['3', NULL], [25e-2, 75e-2], [1e-2, 1e-2])) t(k, s, p, e)"""
    points = AttributePosterior("points", (), "BIGINT", True, False, SparseColumns("s", "p", "e"))
    assert publish_posteriors(client, make_class_posterior("Team", sql, points), method="sampled")[0].row_count is None
    assert client.execute("FROM posterior.team").fetchall() == [(1, 10, 8.0), (2, None, 3.0)]
    assert client.execute("SELECT * EXCLUDE (class, attribute) FROM posterior.marginals").fetchall() == [
        ("1", "2", 0.25, 0.01, "sampled"),
        ("1", "10", 0.75, 0.02, "sampled"),
        ("2", "3", 0.25, 0.01, "sampled"),
        ("2", "NULL", 0.75, 0.01, "sampled"),
    ]


def test_sampled_run_labels_exact_attributes(client):
    sql = "SELECT 1 AS k, 25e-2 AS f, 75e-2 AS t, 1e-2 AS e"
    team = make_class_posterior(
        "Team", sql, make_boolean_attribute("strong", "f t", errors="e e"), make_boolean_attribute("rich", "f t")
    )
    publish_posteriors(client, team, method="sampled", log_evidence=build.literal(None))
    rows = client.execute("SELECT DISTINCT attribute, error, method FROM posterior.marginals ORDER BY 1").fetchall()
    assert rows == [("rich", 0, "exact"), ("strong", 0.01, "sampled")]
    assert client.execute("SELECT log_evidence FROM posterior.run").fetchall() == [(None,)]


def test_composite_keys_keep_their_types_and_subclasses_are_not_repeated(client):
    sql = "SELECT DATE '2026-01-02' AS a, 3 AS b, 0e0 AS f, 1e0 AS t"
    game = make_class_posterior("Game", sql, make_boolean_attribute("won", "f t"), keys={"day": "a", "number": "b"})
    publish_posteriors(client, game, game._replace(name="Final", root_class="Game"))
    assert client.execute("SELECT typeof(day), number FROM posterior.final").fetchall() == [("DATE", 3)]
    assert client.execute("SELECT class, key FROM posterior.marginals").fetchall() == [("Game", "2026-01-02, 3")] * 2


def test_colliding_names_get_suffixes(client):
    sql = "SELECT 1 AS k, 25e-2 AS f, 75e-2 AS t"
    attributes = [
        make_dense_attribute("x", "12", "f t", "INT"),
        make_dense_attribute("x_mean", "aA", "f t"),
        make_dense_attribute("id", ["it's", 'a "b"'], "f t"),
    ]
    views = publish_posteriors(
        client, make_class_posterior("Run", sql, *attributes), make_class_posterior("Marginals", sql)
    )
    assert [view.name for view in views] == ["marginals", "run_2", "marginals_2", "run"]
    assert fetch_records(client, "FROM posterior.run_2") == [
        {"id": 1, "x": 2, "x_1": 0.25, "x_2": 0.75, "x_mean_2": 1.75, "x_mean": "A"}
        | {"x_mean_a": 0.25, "x_mean_A_2": 0.75, "id_2": 'a "b"', "id_it's": 0.25, 'id_a "b"': 0.75}
    ]
    assert list(views[1].renamed_columns) == ["id_2", "x_mean_2", "x_mean_A_2"]


def test_suffixed_name_avoids_requested_names():
    assert deduplicate_names(["a", "A", "a_2", "a"]) == ["a", "A_3", "a_2", "a_4"]


def test_new_run_drops_views_of_removed_classes(client):
    publish_posteriors(client, STUDENT)
    publish_posteriors(client, live=True)
    assert sorted(client.execute("SELECT table_name FROM information_schema.tables").fetchall()) == [
        ("marginals",),
        ("run",),
        ("run",),
    ]
    assert client.execute("FROM posterior.marginals").fetchall() == []


def test_failed_publish_keeps_previous_run(client):
    publish_posteriors(client, STUDENT)
    before = client.execute("FROM posterior.marginals").fetchall()
    with pytest.raises(DatabaseError, match="half way"):
        publish_posteriors(
            client, STUDENT._replace(name="Other"), make_class_posterior("Bad", "SELECT error('half way')::INT AS k")
        )
    assert client.execute("FROM posterior.marginals").fetchall() == before


@pytest.mark.parametrize("stem", ["school", "posterior"])
@pytest.mark.parametrize("live", [False, True])
def test_views_work_after_the_file_is_renamed_or_attached(tmp_path, live, stem):
    with duckdb.connect(tmp_path / f"{stem}.duckdb") as client:
        client.execute("CREATE TABLE coin AS SELECT 1 AS k, 25e-2 AS f, 75e-2 AS t")
        sql = f"WITH c AS (FROM {stem}.main.coin) SELECT * FROM c WHERE k IN (SELECT k FROM {stem}.main.coin)"
        log_evidence = sqlglot.parse_one(f"(SELECT ln(max(t)) FROM {stem}.main.coin)")
        publish_posteriors(
            client,
            make_class_posterior("Coin", sql, make_boolean_attribute("up", "f t")),
            live=live,
            catalog=stem,
            log_evidence=log_evidence,
        )
        assert client.execute(f"SELECT up FROM {stem}.posterior.coin").fetchall() == [(True,)]
    with duckdb.connect(tmp_path / f"{stem}.duckdb") as client:
        assert client.execute(f"SELECT up FROM {stem}.posterior.coin").fetchall() == [(True,)]
    moved = (tmp_path / f"{stem}.duckdb").rename(tmp_path / "moved.duckdb")
    for name, prefix in ((moved, "posterior"), (":memory:", "other.posterior")):
        with duckdb.connect(name) as client:
            if name != moved:
                client.execute(f"CREATE TABLE coin (decoy INT); ATTACH '{moved}' AS other")
            assert client.execute(f"SELECT up_true FROM {prefix}.coin").fetchall() == [(0.75,)]
            assert client.execute(f"SELECT count(*) FROM {prefix}.marginals").fetchall() == [(2,)]
            assert client.execute(f"SELECT exp(log_evidence) FROM {prefix}.run").fetchall() == [(0.75,)]
