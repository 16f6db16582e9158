"""`map` on models with reals."""

import numpy as np
import pytest
from pytest import approx
from scipy import optimize, stats

import prmdb
from oracle.linear_normal import generate_linear_normal_case


def get_values(result):
    return dict(zip(result["variable"], result["value"].where(result["state"].isna(), result["state"]), strict=True))


@pytest.mark.parametrize("expressions", [(), ("Team.skill", "Day.total")])
def test_linear_normal_mode_is_the_mean(open_model, expressions):
    case = generate_linear_normal_case(2)
    result = open_model(case.text).map(*expressions)
    assert set(result["method"]) == {"exact"}
    values = {name: value for name, value in get_values(result).items() if not name.endswith("rich")}
    assert len(values) == (11 if expressions else len(case.variables))
    assert values == approx({name: case.compute_posterior(case.variables[name])[0] for name in values})


def test_modes_are_on_the_natural_scale(open_single_class):
    result = open_single_class(
        "a: {p: {lognormal: 1, sd: 0.5}}",
        "b: {p: {gamma: 6, shape: 3}}",
        "n: {p: {poisson: b}}",
        "c: {p: {negative_binomial: 7, dispersion: 3}}",
        "d: {p: {binomial: 0.9, trials: 3}}",
        "is_large: {value: a > 2}",
        rows="[{id: 1, n: 5}]",
    ).map()
    assert set(result["method"]) == {"exact"}
    values = list(get_values(result).values())
    assert values[:5] == approx([np.exp(0.75), 7 / 1.5, 5, stats.nbinom.pmf(range(30), 3, 0.3).argmax(), 3])
    assert values[5] == "true"


def test_search_finds_the_higher_of_two_modes(open_single_class):
    model = open_single_class(
        "x: {p: {normal: 0, sd: 2}}", "y: {p: {student_t: x, scale: 0.2, df: 1}}", rows="[{id: 1, y: 7}]"
    )
    grid = np.linspace(-2, 9, 110_001)
    result = model.map("T.x")
    assert result["method"].tolist() == ["approximate"]
    assert result["value"][0] == approx(
        grid[(stats.norm(0, 2).pdf(grid) * stats.t(1, 7, 0.2).pdf(grid)).argmax()], abs=1e-3
    )
    with pytest.raises(prmdb.RefusedError, match="log-concave"):
        model.map(method="exact")


def test_discrete_unknowns_are_assigned_too(open_single_class):
    model = open_single_class(
        "z: {p: 0.3}",
        "x: {p: {normal: 4 * z::INT, sd: 1}}",
        "y: {p: {normal: x, sd: 1}}",
        "won: {p: {logit: x - 3}}",
        rows="[{id: 1, y: 5}]",
    )
    result = model.map()
    expected = optimize.minimize_scalar(lambda x: (x - 4) ** 2 / 2 + (x - 5) ** 2 / 2 + np.logaddexp(0, 3 - x)).x
    assert list(get_values(result).values()) == ["true", approx(expected), 5, "true"]
    assert set(result["method"]) == {"approximate"}
    assert model.map("T.z")[["state", "method"]].to_numpy().tolist() == [["true", "exact"]]


@pytest.mark.parametrize(
    ("distribution", "given", "message"),
    [("{gamma: 1, shape: 0.5}", (), "no finite, smooth mode"), ("{normal: 0, sd: 1}", "T[1].x > 1", "smooth mode")],
)
def test_density_without_a_mode_is_refused(open_single_class, distribution, given, message):
    with pytest.raises(prmdb.RefusedError, match=message):
        open_single_class(f"x: {{p: {distribution}}}").map(given=given)
