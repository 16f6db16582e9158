"""Stored keys under `among`, and the counts of generic instances that have an owner, are evidence."""

import duckdb
import pandas as pd
import pytest
from pytest import approx

import prmdb
from fixtures.result_helpers import get_probability
from prmdb import ImpossibleEvidenceError, RefusedError
from prmdb_sql.database import Database

RACES = """
Runner:
  rows: [{id: a, race_id: 1}, {id: b, race_id: 1}, {id: c, race_id: 2}]
  references: {race: {to: Race, via: race_id, inverse: runners}}
  attributes: {fast: {p: 0.5}}
Race:
  rows: [{id: 1, winner_id: a}, {id: 2, winner_id: a}]
  references:
    winner: {to: Runner, via: winner_id, fill: {among: runners, weight: CASE WHEN candidate.fast THEN 3 ELSE 1 END}}
"""
# P(a wins race 1) is (3/4 + 1/2) / 2 if a is fast, and (1/4 + 1/2) / 2 if not. In race 2, a is no candidate.
FAST_GIVEN_WIN = 0.625
FAMILY = """
Town: {rows: [{id: 1}], attributes: {boom: {p: 0.5}}}
Child:
  rows: [{id: 1}, {id: 2}]
  references: {mother: {to: Woman, inverse: children, fill: generic}}
  attributes: {orphan: {p: 0.25}}
Woman:
  references: {children: {to: Child, count: n, inverse: mother}}
  attributes:
    adult: {p: 0.5}
    n: {states: [0, 1], p: [{adult: {0: 0.25, 1: 0.75}}, {else: {0: 0.75, 1: 0.25}}]}
    tired: {p: 0.5}
"""
COUPLED_FAMILY = FAMILY.replace("{adult: {0", "{'Town[1].boom': {0")
OPTIONAL_FILL = "fill: [{orphan: none}, {else: generic}]"
LINEAGE = """
Town: {rows: [{id: 1}], attributes: {boom: {p: 0.5}}}
Woman:
  rows: [{id: 1}]
  references:
    mother: {to: Woman, inverse: children}
    children: {to: Woman, count: n, inverse: mother}
  attributes:
    adult: {p: 0.5}
    n: {states: [0, 1], p: [{adult: {0: 0.25, 1: 0.75}}, {else: {0: 0.75, 1: 0.25}}]}
    tall: {p: CASE WHEN adult THEN 0.4 ELSE 0 END + CASE WHEN mother.tall THEN 0.5 ELSE 0 END}
"""


@pytest.mark.parametrize("method", ["exact", "sample"])
def test_stored_key_informs_weights(open_classes, method):
    answer = open_classes(RACES).query("Runner[a].fast", method=method)
    assert get_probability(answer) == approx(FAST_GIVEN_WIN, abs=1e-9 if method == "exact" else 0.03)


@pytest.mark.parametrize("candidates", ["Runner", "runners"])
@pytest.mark.parametrize(("winner_id", "won_id"), [("a", "null"), ("null", "1"), ("a", "1")])
def test_key_on_either_side_of_a_link_is_one_observation(open_classes, candidates, winner_id, won_id):
    races = open_classes(f"""
    Runner:
      rows: [{{id: a, race_id: 1, won_id: {won_id}}}, {{id: b, race_id: 1, won_id: null}}]
      references:
        race: {{to: Race, via: race_id, inverse: runners}}
        won: {{to: Race, via: won_id, fill: none}}
      attributes: {{fast: {{p: 0.5}}}}
    Race:
      rows: [{{id: 1, winner_id: {winner_id}}}]
      references:
        winner:
          to: Runner
          via: winner_id
          inverse: won
          fill: {{among: {candidates}, weight: 1 + 2 * candidate.fast::INT}}
    """)
    assert get_probability(races.query("Runner[a].fast")) == approx(FAST_GIVEN_WIN)
    assert get_probability(races.query("Runner[a].fast", do="Race[1].winner = a")) == approx(0.5)
    assert get_probability(races.query("Runner[a].fast", forget="Race[1].winner")) == approx(0.5)


def test_forget_and_do_retract_key_evidence(open_classes):
    races = open_classes(RACES)
    assert get_probability(races.query("Runner[a].fast", forget="Race[1].winner")) == approx(0.5)
    assert get_probability(races.query("Runner[a].fast", do="Race[1].winner = a")) == approx(0.5)
    observed_again = races.query("Runner[a].fast", forget="Race[1].winner", given="Race[1].winner = a")
    assert get_probability(observed_again) == approx(FAST_GIVEN_WIN)


@pytest.mark.parametrize("candidates", ["runners", "Runner"])
def test_whatif_distinguishes_observe_set_do_and_forget(open_classes, candidates):
    text = RACES.replace("among: runners", f"among: {candidates}").replace("{id: 2, winner_id: a}", "{id: 2}")
    lines = [("observe", "a"), ("observe", "b"), ("set", "b"), ("do", "b"), ("forget", None)]
    scenarios = pd.DataFrame(
        [(f"{action} {key}", action, "Race", "1", "winner", key) for action, key in lines],
        columns=["scenario", "action", "class", "key", "attribute", "value"],
    )
    result = open_classes(text).whatif(scenarios, "Runner[a].fast")
    # With three runners, P(a wins | a is fast) = (3/5 + 2 * 3/7 + 1/3) / 4, and each wins a third of all races.
    expected_if_won = FAST_GIVEN_WIN if candidates == "runners" else 1.5 * (3 / 5 + 6 / 7 + 1 / 3) / 4
    expected_if_lost = 1 - expected_if_won if candidates == "runners" else (1.5 - expected_if_won) / 2
    assert list(result[result["state"] == "true"]["probability"]) == approx(
        [expected_if_won, expected_if_lost, expected_if_lost, 0.5, 0.5]
    )


def test_explain_lists_stored_key(open_classes):
    result = open_classes(RACES).explain("Runner[a].fast")
    assert any({"Race[1].winner", "a"} <= set(row) for row in result.astype(str).to_numpy().tolist())


def test_map_uses_stored_key(open_classes):
    result = open_classes(RACES).map(["Runner[a].fast", "Runner[b].fast"])
    assert list(result["state"]) == ["true", "false"]


def test_learn_uses_stored_key(open_classes, tmp_path):
    text = """
    Runner:
      sql: SELECT range AS id, range // 2 AS heat_id, CASE WHEN range % 2 = 1 THEN false END AS fast FROM range(400)
      references: {heat: {to: Heat, via: heat_id, inverse: runners}}
      attributes: {fast: {p: rate}}
    Heat: {sql: SELECT range AS id FROM range(200)}
    Race:
      sql: SELECT range AS id, range // 3 AS heat_id, range // 3 * 2 AS winner_id FROM range(600)
      references:
        heat: {to: Heat, via: heat_id}
        winner: {to: Runner, via: winner_id, fill: {among: heat.runners, weight: 1 + 2 * candidate.fast::INT}}
    """
    open_classes(text)
    path = tmp_path / "model.yaml"
    path.write_text("parameters: {rate: 0.5}\n" + path.read_text())
    # In each heat a hidden runner beats a slow one thrice: the likelihood is
    # (1 - rate) * (27 * rate + 8 * (1 - rate)) / 64.
    assert prmdb.open(path).learn(tmp_path / "fitted.yaml")["value"][0] == approx(11 / 38, abs=0.01)


def test_stored_key_with_zero_weight_is_impossible(open_classes):
    with pytest.raises(ImpossibleEvidenceError, match="stored key of winner"):
        open_classes(RACES.replace("ELSE 1", "ELSE 0")).query("Runner[b].fast", given="NOT Runner[a].fast")


@pytest.mark.parametrize("weight", ["1 + candidate.id", "1 + candidate.fast::INT"])
def test_stored_keys_do_not_materialize_candidate_pairs(open_classes, weight, monkeypatch):
    row_counts, store = [], Database.create_temp_table

    def record_row_count(database, query, *arguments):
        row_counts.append((stored := store(database, query, *arguments))[1])
        return stored

    monkeypatch.setattr(Database, "create_temp_table", record_row_count)
    text = f"""
    Runner: {{sql: SELECT range AS id FROM range(300), attributes: {{fast: {{p: 0.5}}}}}}
    Race:
      sql: SELECT range AS id, range % 2 AS winner_id FROM range(300)
      references: {{winner: {{to: Runner, via: winner_id, fill: {{among: Runner, weight: {weight}}}}}}}
    """
    expected = 1 if "fast" in weight else 0.5
    assert get_probability(open_classes(text).query("Race[0].winner.fast")) == approx(expected)
    assert max(row_counts) == 300


@pytest.mark.parametrize("edits", [{}, {"do": "Child[1].mother.tired = true"}], ids=["sealed", "unrolled"])
def test_generic_mother_has_a_child(open_classes, edits):
    assert get_probability(open_classes(FAMILY).query("Child[1].mother.adult", **edits)) == approx(0.75)


def test_count_from_a_value_attribute_is_conditioned(open_classes):
    text = FAMILY.replace("count: n", "count: k") + "    k: {value: n * 2}\n"
    assert get_probability(open_classes(text).query("Child[1].mother.adult")) == approx(0.75)


def test_setting_the_count_to_zero_is_impossible(open_classes):
    with pytest.raises(ImpossibleEvidenceError, match="at least 1"):
        open_classes(FAMILY).query("Child[1].mother.n", do="Child[1].mother.n = 0")


@pytest.mark.parametrize("probability_sql", ["0.5", "0.5 + 0 * count(children)"], ids=["sealed", "with its owner"])
def test_constraint_is_no_evidence_of_existence(open_classes, probability_sql):
    text = FAMILY.replace("fill: generic", OPTIONAL_FILL).replace("tired: {p: 0.5}", f"tired: {{p: {probability_sql}}}")
    answer = open_classes(text).query("coalesce(Child[1].mother.adult AND Child[1].mother.tired, false)")
    assert get_probability(answer) == approx(0.75 * 0.75 * 0.5)


def test_count_that_reads_a_row_is_evidence_about_it(open_classes):
    assert get_probability(open_classes(COUPLED_FAMILY).query("Town[1].boom")) == approx(9 / 10)
    assert get_probability(open_classes(COUPLED_FAMILY).query("Town[1].boom", new="x=Child")) == approx(27 / 28)


def test_bound_input_of_count_is_evidence_about_owner(open_classes):
    text = FAMILY.replace("fill: generic", "bind: {adult: orphan}")
    assert get_probability(open_classes(text).query("Child[1].orphan")) == approx(0.5)


def test_every_generic_ancestor_is_conditioned(open_classes):
    # A generic mother is tall with probability t = 0.4 * 0.75 + 0.5 * t.
    assert get_probability(open_classes(LINEAGE).query("Woman[1].tall")) == approx(0.4 * 0.5 + 0.5 * 0.6, abs=1e-6)


@pytest.mark.parametrize(
    ("text", "target"),
    [
        (LINEAGE.replace("{adult: {0", "{tall: {0"), "Woman[1].tall"),
        (LINEAGE.replace("{adult: {0", "{'Town[1].boom': {0"), "Town[1].boom"),
        (COUPLED_FAMILY.replace("fill: generic", OPTIONAL_FILL), "Town[1].boom"),
    ],
    ids=["inherited count", "endless evidence about a row", "uncertain number of instances"],
)
def test_count_constraints_without_finite_product_are_refused(open_classes, text, target):
    with pytest.raises(RefusedError, match="cannot condition on the count of children"):
        open_classes(text).query(target)


def test_recursive_counts_may_read_observed_attribute(open_classes):
    text = LINEAGE.replace("{adult: {0", "{'adult AND Town[1].boom': {0").replace("{id: 1}]", "{id: 1, boom: true}]", 1)
    assert get_probability(open_classes(text).query("Woman[1].mother.mother.mother.adult")) == approx(0.75)


def test_iconize_keeps_the_constraint_of_a_private_part(open_classes, tmp_path):
    text = FAMILY.replace("Child:\n  rows: [{id: 1}, {id: 2}]", "Child:") + (
        "Desk:\n  rows: [{id: 1}]\n  references: {pupil: {to: Child, private: true}}\n"
        "  attributes: {tidy: {p: pupil.mother.adult::INT}}\n"
    )
    open_classes(text).iconize("Desk", tmp_path / "icon.yaml")
    assert get_probability(prmdb.open(tmp_path / "icon.yaml").query("Desk[1].tidy")) == approx(0.75)
    with pytest.raises(RefusedError, match="reads an input"):
        open_classes(text.replace("{adult: {0", "{'Town[1].boom': {0")).iconize("Desk", tmp_path / "other.yaml")


def test_log_evidence_is_normalized_under_an_intervention_on_a_count(open_classes, tmp_path):
    family = FAMILY.replace("{id: 1}, {id: 2}", "{id: 1, orphan: true}, {id: 2}")
    open_classes(family).infer(out=tmp_path / "out.duckdb", do=["Child[1].mother.adult = true"])
    with duckdb.connect(tmp_path / "out.duckdb") as connection:
        assert connection.execute("SELECT exp(log_evidence) FROM posterior.run").fetchone() == (approx(0.25),)
