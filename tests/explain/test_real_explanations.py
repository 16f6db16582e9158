"""`explain` on models with reals, against dense linear algebra and quadrature."""

import numpy as np
import pytest
from pytest import approx
from scipy import special, stats

from oracle.linear_normal import generate_linear_normal_case
from oracle.runner import get_seeds
from prmdb_cli.main import run

COUNTS = """
classes:
  Unit:
    rows: [{{id: 1}}]
    attributes:
      level: {{p: {{normal: 0, sd: 1}}}}
      sold_out: {{p: {{logit: 3 * level - 2}}}}
  Day:
    sql: SELECT i AS id, 1 AS unit_id, unnest({counts}[i + 1:i + 1]) AS sales FROM range({count}) t(i)
    references: {{unit: {{to: Unit, via: unit_id}}}}
    attributes:
      sales: {{p: {{poisson: exp(unit.level)}}}}
"""
GRID = np.linspace(-6, 6, 4001)


def remove_observation(case, name):
    return case._replace(observations={key: value for key, value in case.observations.items() if key != name})


def compute_grid_weights(counts):
    return special.softmax(stats.norm.logpdf(GRID) + stats.poisson.logpmf(np.c_[counts], np.exp(GRID)).sum(axis=0))


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(2))
def test_linear_normal_explanation_matches_dense_algebra(open_model, seed):
    case = generate_linear_normal_case(seed)
    text = "Team[0].skill - Team[1].skill + Day[6].level"
    vector = case.variables["Team[0].skill"] - case.variables["Team[1].skill"] + case.variables["Day[6].level"]
    result = open_model(case.text).explain(text, top=100)
    assert set(result["method"][~result["variable"].str.endswith(".rich")]) == {"exact"}
    mean, sd = case.compute_posterior(vector)
    assert result[["mean", "sd"]].iloc[0].tolist() == approx([mean, sd])
    rows = result[result["kind"] == "without"].set_index("variable")
    for name in case.observations:
        expected = remove_observation(case, name).compute_posterior(vector)
        assert (rows.loc[name, ["mean", "sd"]].tolist() if name in rows.index else [mean, sd]) == approx(expected)
    candidates = result[result["kind"] == "next"]
    assert len(candidates) > 3
    for name, bits in zip(candidates["variable"], candidates["bits"], strict=True):
        _, remaining_sd = case.compute_posterior(vector, [(case.variables[name], 0)])
        assert sd / 2**bits == approx(remaining_sd, abs=1e-6)


def test_comparison_is_exact(open_model):
    case = generate_linear_normal_case(1)
    model, vector = open_model(case.text), case.variables["Game[0].edge"]
    result = model.explain("Game[0].edge > 1", candidate="Team.skill", top=100)
    rows = result.query("kind == 'without' and state == 'true' and variable in @case.observations")
    assert len(rows) > 3
    assert set(rows["method"]) == {"exact"}
    for name, probability in zip(rows["variable"], rows["probability"], strict=True):
        assert probability == approx(stats.norm(*remove_observation(case, name).compute_posterior(vector)).sf(1))


@pytest.mark.parametrize(
    ("text", "values", "count"),
    [("Unit[1].level", GRID, 150), ("Unit[1].sold_out", special.expit(3 * GRID - 2), 12), ("Unit[1].level", GRID, 2)],
)
def test_sampled_effects_match_quadrature(open_model, text, values, count):
    counts = [12, *np.random.default_rng(0).poisson(2, count - 1).tolist()]
    result = open_model(COUNTS.format(counts=counts, count=count)).explain(text, tolerance=0.02)
    rows = result[(result["kind"] == "without") & (result["state"] != "false")]
    assert rows[["variable", "value", "method"]].iloc[0].tolist() == ["Day[0].sales", "12", "sampled"]
    for name, delta, error in zip(rows["variable"], rows["delta"], rows["error"], strict=True):
        weights = compute_grid_weights(np.delete(counts, int(name[4:-7])))
        assert delta == approx((weights - compute_grid_weights(counts)) @ values, abs=2 * error)


def test_discrete_cause_and_event_are_retracted(open_single_class):
    model = open_single_class(
        "z: {p: 0.25}", "x: {p: {normal: 4 * z::INT, sd: 1}}", "y: {p: {normal: x, sd: 1}}", rows="[{id: 1, z: true}]"
    )
    result = model.explain("T[1].x", given="T[1].x > 4", tolerance=0.03).set_index("variable")
    for name, expected in (("--given T[1].x > 4", 4), ("T[1].z", 4 + (2 / np.pi) ** 0.5)):
        assert result.loc[name, "mean"] == approx(expected, abs=2 * result.loc[name, "error"])


def test_real_candidate_of_a_discrete_answer_is_ranked(open_single_class):
    model = open_single_class("z: {p: 0.5}", "y: {p: {normal: 100 * z::INT, sd: 1}}", "a: {p: [{z: 0.6}, {else: 0.4}]}")
    rows = model.explain("T[1].z").query("kind == 'next'")
    assert rows[["variable", "method"]].to_numpy().tolist() == [["T[1].y", "sampled"], ["T[1].a", "exact"]]
    assert 0.85 < rows["bits"].iloc[0] <= 1 + rows["error"].iloc[0]


def test_cli_prints_means_and_paths(tmp_path, capsys):
    path = tmp_path / "m.yaml"
    attributes = "{x: {p: {normal: 0, sd: 1}}, y: {p: {normal: x, sd: 1}}, w: {p: {normal: x, sd: 1}}}"
    path.write_text(f"classes: {{T: {{rows: [{{id: 1, y: 2.5}}], attributes: {attributes}}}}}")
    run(["explain", str(path), "T[1].x"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[4] == ["without", "baseline", "delta", "mean", "sd", "lower", "upper"]
    assert lines[6][:3] == ["T[1].y", "=", "2.5"]
    assert list(map(float, lines[6][3:7])) == [1.25, -1.25, 0, 1]
    assert lines[7] == ["T[1].x", "→", "T[1].y"]
    assert ["T[1].w", f"{np.log2(1.5) / 2:.4f}"] in lines
