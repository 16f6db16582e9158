"""A crossed model of reals, whose ratings stay in Spark."""

import numpy as np
from numpy.testing import assert_allclose

import prmdb
from prmdb_sql.spark.cluster import SparkCluster

MODEL = """
classes:
  Rater: {table: real_rater, attributes: {effect: {p: {normal: 0, sd: 1}}}}
  Item: {table: real_item, attributes: {effect: {p: {normal: 0, sd: 1}}}}
  Rating:
    table: real_rating
    references: {rater: {to: Rater, via: rater_id}, item: {to: Item, via: item_id}}
    attributes: {y: {p: {normal: rater.effect + item.effect, sd: 2}}}
"""
TABLES = {
    "real_rater": "SELECT id FROM range(4)",
    "real_item": "SELECT id FROM range(5)",
    "real_rating": "SELECT id, id % 4 AS rater_id, id % 5 AS item_id, if(id < 70, sin(id), NULL) AS y FROM range(100)",
}


def test_infer_matches_dense_posterior_without_fetching_ratings(session, tmp_path, monkeypatch, set_tuning):
    (path := tmp_path / "ratings.yaml").write_text(MODEL)
    for name, query in TABLES.items():
        session.sql(query).createOrReplaceTempView(name)
    fetched, fetch = [], SparkCluster.fetch_arrow
    monkeypatch.setattr(
        SparkCluster, "fetch_arrow", lambda *arguments: fetched.append(result := fetch(*arguments)) or result
    )
    set_tuning(max_fetched_rows=0)
    assert set(prmdb.open(path, db=session).infer(schema="reals").method) == {"sampled"}
    # 70 ratings are observed and 30 are not. A listing of the catalog is fetched too.
    assert max(table.num_rows for table in fetched) < 30

    ids = np.arange(100)
    design = np.eye(9)[ids % 4] + np.eye(9)[4 + ids % 5]
    covariance = np.linalg.inv(np.eye(9) + design[:70].T @ design[:70] / 4)
    means = covariance @ design[:70].T @ np.sin(ids[:70]) / 4
    items, ratings = (session.table(f"reals.{name}").orderBy("id").toArrow() for name in ("item", "rating"))
    assert_allclose(items["effect"], means[4:], atol=1e-6)
    assert_allclose(items["effect_sd"], np.sqrt(covariance.diagonal()[4:]), rtol=0.01)
    assert_allclose(ratings["y"], [*np.sin(ids[:70]), *design[70:] @ means], atol=1e-6)
    assert_allclose(ratings["y_sd"], np.sqrt(4 + (design @ covariance @ design.T).diagonal()) * (ids >= 70), rtol=0.05)
