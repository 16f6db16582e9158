"""Expressions over many attributes of one row: against closed forms, and against DuckDB on every world."""

import itertools
import json
import math

import duckdb
import numpy as np
import pandas as pd
import pytest

import prmdb


def get_prior(index):
    return (2 + index % 7) / 400


def get_strength(index):
    return (20 + index % 59) / 100


def join_terms(separator, term, count):
    """Join `count` copies of `term`, in which {i} is the index and {q} the strength of a cause."""
    return separator.join(term.format(i=index, q=get_strength(index)) for index in range(count))


def open_plant(count, attributes, rows=({"id": 1},), prior=get_prior, **keys):
    causes = {f"c{index}": {"p": prior(index)} for index in range(count)}
    plant = {"rows": list(rows), "attributes": causes | attributes}
    return prmdb.from_yaml(json.dumps({**keys, "classes": {"Plant": plant}}))


def get_probability(model, expression, **options):
    result = model.query(expression, method="exact", **options)
    return result.probability[result.state == "true"].sum()


def compute_survival(indices, get_factor=lambda index: 1 - get_strength(index)):
    return math.prod(1 - get_prior(index) + get_prior(index) * get_factor(index) for index in indices)


NOISY_ORS = {
    "cast": "(1 - {q} * c{i}::INT)",
    "case": "CASE WHEN c{i} THEN 1 - {q} ELSE 1 END",
    "power": "(1 - {q}) ^ c{i}::INT",
}


@pytest.mark.parametrize(("form", "count"), [("cast", 30), ("case", 30), ("power", 30)])
def test_noisy_or_matches_closed_form(form, count):
    model = open_plant(count, {"stops": {"p": f"1 - 0.95 * {join_terms(' * ', NOISY_ORS[form], count)}"}})
    marginal = 1 - 0.95 * compute_survival(range(count))
    likelihood = 1 - 0.95 * (1 - get_strength(3)) * compute_survival({*range(count)} - {3})
    posterior = get_probability(model, "Plant[1].c3", given="Plant[1].stops")
    assert posterior == pytest.approx(get_prior(3) * likelihood / marginal, rel=1e-9)


def test_noisy_or_in_a_clamp_a_list_or_weights_matches_closed_form():
    survival = f"0.95 * {join_terms(' * ', NOISY_ORS['cast'], 30)}"
    for distribution in (
        f"greatest(0, least(1, 1 - {survival}))",
        f"least(1, 1 - 0.95 * list_product([{join_terms(', ', NOISY_ORS['cast'], 30)}]))",
        {"weights": {"true": f"100 * (1 - {survival})", "false": f"100 * {survival}"}},
    ):
        actual = get_probability(open_plant(30, {"stops": {"p": distribution}}), "Plant[1].stops")
        assert actual == pytest.approx(1 - 0.95 * compute_survival(range(30)), rel=1e-9)


def test_factor_above_one_stays_outside_the_chain():
    attributes = {
        "hot": {"p": 0.5},
        "busy": {"p": 0.25},
        "load": {"value": "hot::INT + busy::INT"},
        "runs": {"p": f"0.2 * (1 + 0.6 * load) * {join_terms(' * ', NOISY_ORS['cast'], 30)}"},
    }
    actual = get_probability(open_plant(30, attributes), "Plant[1].runs")
    assert actual == pytest.approx(0.2 * (1 + 0.6 * 0.75) * compute_survival(range(30)), rel=1e-9)


def test_noisy_or_as_hazards_or_behind_a_value_matches_closed_form():
    product = join_terms(" * ", NOISY_ORS["cast"], 30)
    attributes = {
        "hazard": {"p": f"1 - exp(-2 * ({join_terms(' + ', '{q} * c{i}::INT', 30)}))"},
        "risk": {"value": f"1 - {product}"},
        "stops": {"p": "risk"},
    }
    model = open_plant(30, attributes)
    expected = 1 - compute_survival(range(30), lambda index: math.exp(-2 * get_strength(index)))
    assert get_probability(model, "Plant[1].hazard") == pytest.approx(expected)
    assert get_probability(model, "Plant[1].stops") == pytest.approx(1 - compute_survival(range(30)))
    assert get_probability(model, "Plant[1].stops", do="Plant[1].risk = 0.25") == pytest.approx(0.25)


@pytest.mark.parametrize("states", [["none", "mild", "severe"], ["severe", "mild", "none"]])
def test_noisy_max_matches_closed_form(states):
    attributes = {
        "at_most_none": {"value": f"0.9 * {join_terms(' * ', '(1 - c{i}::INT)', 30)}"},
        "at_most_mild": {"value": f"0.99 * {join_terms(' * ', NOISY_ORS['cast'], 30)}"},
        "level": {
            "states": states,
            "p": {"none": "at_most_none", "mild": "at_most_mild - at_most_none", "severe": "1 - at_most_mild"},
        },
    }
    result = open_plant(30, attributes).query("Plant[1].level", method="exact")
    none, at_most_mild = 0.9 * compute_survival(range(30), lambda _: 0), 0.99 * compute_survival(range(30))
    expected = {"none": none, "mild": at_most_mild - none, "severe": 1 - at_most_mild}
    assert dict(zip(result.state, result.probability, strict=True)) == pytest.approx(expected, rel=1e-9)


def test_noisy_or_inside_generic_instance_matches_closed_form():
    attributes = {f"c{index}": {"p": get_prior(index)} for index in range(30)}
    attributes["stops"] = {"p": f"1 - {join_terms(' * ', NOISY_ORS['cast'], 30)}"}
    site = {"rows": [{"id": 1}], "references": {"plant": {"to": "Plant"}}}
    model = prmdb.from_yaml(json.dumps({"classes": {"Plant": {"attributes": attributes}, "Site": site}}))
    assert get_probability(model, "Site[1].plant.stops") == pytest.approx(1 - compute_survival(range(30)))


def compute_count_distribution(count):
    distribution = np.ones(1)
    for index in range(count):
        distribution = np.convolve(distribution, [1 - get_prior(index), get_prior(index)])
    return distribution


def test_deterministic_forms_match_closed_forms():
    count, priors = 30, np.array([get_prior(index) for index in range(30)])
    total = join_terms(" + ", "c{i}::INT", count)
    attributes = {
        "any_fault": {"value": join_terms(" OR ", "c{i}", count)},
        "many": {"value": f"{total} >= 3"},
        "score": {"p": {"logit": f"{total} - 4"}},
        "worst": {"value": f"greatest({join_terms(', ', '{i} * c{i}::INT', count)}) < 20"},
        "first": {"p": [*({f"c{index}": get_strength(index)} for index in range(count)), {"else": 0.01}]},
    }
    counts, survival = compute_count_distribution(count), np.cumprod([1, *(1 - priors)])
    expected = [
        1 - counts[0],
        counts[3:].sum(),
        counts @ (1 / (1 + np.exp(4 - np.arange(count + 1)))),
        np.prod(1 - priors[20:]),
        survival @ [*(priors * [get_strength(index) for index in range(count)]), 0.01],
    ]
    model = open_plant(count, attributes)
    assert [get_probability(model, f"Plant[1].{name}") for name in attributes] == pytest.approx(expected, rel=1e-9)


def test_chain_deeper_than_the_operator_limit_keeps_its_signs():
    signs = ["-" if index % 3 else "+" for index in range(300)]
    total = "0 " + " ".join(f"{sign} {index} * c{index % 10}::INT" for index, sign in enumerate(signs))
    result = open_plant(10, {"total": {"value": total}}).query("Plant[1].total")
    expected = sum(int(f"{sign}{index}") * get_prior(index % 10) for index, sign in enumerate(signs))
    assert result.state.astype(float) @ result.probability == pytest.approx(expected)


@pytest.fixture
def lower_thresholds(monkeypatch):
    for name in ("_MAX_PARENTS", "_MAX_CONFIGURATIONS", "_MAX_STEP_CONFIGURATIONS"):
        monkeypatch.setattr(f"prmdb.compiler.decomposition.{name}", 2)
    monkeypatch.setattr("prmdb.compiler.noisy_products._MAX_UNKNOWN_PARENTS", 2)


PRODUCT = "(1 - 0.2 * c0::INT) * (1 - rate * c1::INT) * pow(0.5, c2::INT) * (1 - 0.9 * c3::INT)"
# Each entry of `PROBABILITIES` and `VALUES` may read the nullable attributes n0 and n1.
NULLABLE = {"n0": "CASE WHEN c0 THEN c4 END", "n1": "CASE WHEN NOT c1 THEN c2 END"}
PROBABILITIES = [
    f"1 - 0.9 * {PRODUCT}",
    f"(1 - {PRODUCT}) * (1 - {PRODUCT})",
    f"CASE WHEN c4 THEN 0.5 * {PRODUCT} ELSE 1 - {PRODUCT} / 2 END",
    f"coalesce(1 - {PRODUCT} * (1 - 0.5 * n0::INT), 0.125)",
    f"CASE WHEN n0 IS NULL THEN 0.3 ELSE {PRODUCT} * (1 - 0.5 * coalesce(n0, false)::INT) END",
    f"greatest(0, least(1 - 0.9 * {PRODUCT}, 1))",
    f"least(0.95, 0.9 - 0.9 * {PRODUCT} * (1 - 0.5 * n0::INT))",
    "list_product([1 - 0.5 * n0::INT, 1 - rate * c1::INT, 1 - 0.3 * c2::INT, 1 - 0.9 * c3::INT])",
    "coalesce(list_product([1 - 0.5 * n0::INT, 0.5 * n1::INT, CASE WHEN c3 THEN 0.2 END]), 0.7)",
    # These bounds bind, so the probability is not affine in the product.
    f"least(0.5, {PRODUCT})",
    f"greatest({PRODUCT}, 0.5 * c4::INT)",
    # Neither of these is a probability once an indicator replaces its product.
    "0.1 * (1 + 0.5 * c0::INT) * (1 + rate * c1::INT) * (1 + (c2 OR c4)::INT) * (1 + 0.1 * c3::INT)",
    f"{PRODUCT} - 0.001",
    "CASE WHEN c0 THEN 0.1 WHEN n1 THEN 0.2 WHEN c3::INT = 0 THEN 0.3 WHEN c4 THEN 0.4 ELSE 0.5 / c3::INT END",
]
VALUES = [
    "n0 OR c3 OR n1 OR c2",
    "n0 AND c3 AND n1",
    "c0::INT - n1::INT - (c3::INT - c4::INT) + c2::INT",
    "least(n0::INT, 2 * n1::INT, 3 + c3::INT, 4 - c4::INT)",
    "coalesce(n0, n1, c3)",
    "c4 NOT IN (n0, n1, c3)",
    "list_sum([n0::INT, n1::INT, c3::INT, c4::INT])",
    "list_bool_and([n0, n1, c3])",
    "c0::INT | n1::INT | c3::INT | c4::INT",
    "CASE c0::INT + c1::INT WHEN 0 THEN c2 WHEN 1 THEN n0 WHEN 2 THEN c3 ELSE c4 END",
    "CASE WHEN n0 THEN 'z' WHEN c1 THEN 'b' WHEN c2 THEN 'k' WHEN c3 THEN 'a' ELSE 'c' END",
]


def enumerate_worlds(expression, rate):
    """Return the value of `expression`, its text, and c1 in each world, all of which are equally probable."""
    worlds = pd.DataFrame(itertools.product([False, True], repeat=5), columns=[f"c{index}" for index in range(5)])
    columns = ", ".join(f"{value} AS {name}" for name, value in NULLABLE.items())
    query = f"SELECT {expression} AS x, x::VARCHAR, c1 FROM (SELECT *, {columns}, {rate} AS rate FROM worlds)"
    with duckdb.connect() as connection:
        return connection.register("worlds", worlds).sql(query).fetchall()


def open_small_plant(attribute):
    attributes = {name: {"value": value} for name, value in NULLABLE.items()} | {"x": attribute}
    return open_plant(5, attributes, [{"id": 1, "rate": 0.25}], lambda index: 0.5)


@pytest.mark.parametrize("expression", PROBABILITIES)
def test_decomposed_probability_equals_enumeration(expression, lower_thresholds):
    expected = sum(float(value) for value, _, c1 in enumerate_worlds(expression, 0.25) if c1) / 32
    actual = get_probability(open_small_plant({"p": expression}), "Plant[1].x AND Plant[1].c1")
    assert actual == pytest.approx(expected, rel=1e-9)


HAZARD = "exp(-0.5 * c0::INT - rate * c1::INT - c2::INT - 2 * c3::INT)"
OTHER_PRODUCT = "(1 - 0.1 * c0::INT) * (1 - 0.6 * c1::INT) * (1 - 0.3 * c4::INT)"


@pytest.mark.parametrize(
    "probabilities",
    [
        [PRODUCT, f"0.25 * (1 - {PRODUCT})", f"0.75 * (1 - {PRODUCT})"],
        [HAZARD, f"1 - {HAZARD}", "0"],
        # Products that are not ordered get independent indicators.
        [f"{PRODUCT} / 2", f"{OTHER_PRODUCT} / 2", f"1 - {PRODUCT} / 2 - {OTHER_PRODUCT} / 2"],
        # One indicator cannot stand for both factors of a square.
        [f"(1 - {PRODUCT}) * (1 - {PRODUCT})", f"1 - (1 - {PRODUCT}) * (1 - {PRODUCT})", "0"],
    ],
)
def test_decomposed_named_states_equal_enumeration(probabilities, lower_thresholds):
    expected = sum(float(value) for value, _, c1 in enumerate_worlds(probabilities[0], 0.25) if c1) / 32
    model = open_small_plant({"states": list("abc"), "p": dict(zip("abc", probabilities, strict=True))})
    assert get_probability(model, "Plant[1].x = 'a' AND Plant[1].c1") == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("other_weight", [f"3 - 2 * {PRODUCT}", "3", f"3 + c4::INT - 2 * {PRODUCT}"])
def test_decomposed_weights_equal_enumeration(other_weight, lower_thresholds):
    worlds = enumerate_worlds(f"2 * {PRODUCT} / (2 * {PRODUCT} + {other_weight})", 0.25)
    model = open_small_plant({"states": list("ab"), "p": {"weights": {"a": f"2 * {PRODUCT}", "b": other_weight}}})
    expected = sum(float(value) for value, _, c1 in worlds if c1) / 32
    assert get_probability(model, "Plant[1].x = 'a' AND Plant[1].c1") == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("condition", "weights"),
    [
        ("n0 IS NULL", (PRODUCT, "1")),
        ("n0::INT + c2::INT > 0", (PRODUCT, "1")),
        ("n0 IS NULL", (PRODUCT, f"1 - {PRODUCT}")),
        ("rate > 0", (f"9e-6 * {PRODUCT}", "1")),
    ],
)
def test_weights_in_a_case_equal_enumeration(condition, weights, lower_thresholds):
    first, second = weights
    worlds = enumerate_worlds(f"CASE WHEN {condition} THEN {first} / ({first} + {second}) ELSE 0.5 END", 0.25)
    cases = [{condition: {"weights": {"a": first, "b": second}}}, {"else": {"weights": {"a": 1, "b": 1}}}]
    model = open_small_plant({"states": list("ab"), "p": cases})
    expected = sum(float(value) for value, _, c1 in worlds if c1) / 32
    assert get_probability(model, "Plant[1].x = 'a' AND Plant[1].c1") == pytest.approx(expected, rel=1e-9, abs=0)


def test_negative_weights_with_a_constant_total_are_an_error(lower_thresholds):
    model = open_small_plant({"p": {"weights": {"true": f"0 - {PRODUCT}", "false": f"{PRODUCT} - 1"}}})
    with pytest.raises(prmdb.ModelError):
        model.query("Plant[1].x")


@pytest.mark.parametrize(
    "expression",
    [
        f"0.2 * {PRODUCT} * (1 + 0.6 * total)",
        f"1 - 0.2 * {PRODUCT} * (1 + 0.6 * total)",
        f"0.3 * {PRODUCT} * (0.9 + 0.2 * greatest(total * 3 - 4, 0))",
        f"least(1, {PRODUCT} * (1 + 0.6 * total))",
        f"greatest(0, {PRODUCT} * (1 - 0.6 * total))",
        "0.2 * list_product([1 - rate * c1::INT, 1 - 0.3 * c2::INT, 1 - 0.9 * c3::INT, 1 + 0.6 * total])",
    ],
)
def test_factor_that_leaves_the_unit_interval_at_undeclared_states_equals_enumeration(expression, lower_thresholds):
    total = "(c0::INT + c4::INT)"
    model = open_plant(5, {"total": {"value": total}, "x": {"p": expression}}, [{"id": 1, "rate": 0.25}], lambda _: 0.5)
    expected = sum(float(value) for value, *_ in enumerate_worlds(expression.replace("total", total), 0.25)) / 32
    assert get_probability(model, "Plant[1].x") == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("expression", VALUES)
def test_decomposed_value_equals_enumeration(expression, lower_thresholds):
    expected = pd.Series([text or "NULL" for _, text, _ in enumerate_worlds(expression, 0.25)]).value_counts() / 32
    result = open_small_plant({"value": expression}).query("Plant[1].x").query("probability > 0")
    assert dict(zip(result.state.fillna("NULL"), result.probability, strict=True)) == pytest.approx(expected.to_dict())


def test_null_factor_outside_a_guard_is_an_error(lower_thresholds):
    with pytest.raises(prmdb.PrmdbError, match="a probability is NULL"):
        open_small_plant({"p": f"1 - {PRODUCT} * (1 - 0.5 * n0::INT)"}).query("Plant[1].x")


def test_many_cases_over_the_same_parents_stay_one_table():
    worlds = list(itertools.product(["NOT ", ""], repeat=9))[:40]
    cases = [{" AND ".join(f"{sign}c{index}" for index, sign in enumerate(signs)): 0.75} for signs in worlds]
    model = open_plant(9, {"x": {"p": [*cases, {"else": 0.25}]}}, prior=lambda index: 0.5)
    assert get_probability(model, "Plant[1].x") == pytest.approx(0.25 + 0.5 * 40 / 512)


@pytest.mark.parametrize("hidden_count", [0, 3])
def test_learn_maximizes_the_likelihood_of_a_noisy_or(hidden_count, tmp_path, monkeypatch):
    monkeypatch.setattr("prmdb.compiler.noisy_products._MAX_UNKNOWN_PARENTS", 2)
    generator, count = np.random.default_rng(0), 20
    causes = generator.random((300, count)) < [get_prior(index) for index in range(count)]
    stops = generator.random(len(causes)) < 1 - 0.9 * 0.3 ** causes.sum(axis=1)
    observed = causes[:, hidden_count:]
    rows = [
        {"id": row, "stops": bool(stops[row])}
        | {f"c{hidden_count + index}": bool(cause) for index, cause in enumerate(values)}
        for row, values in enumerate(observed)
    ]
    attributes = {"stops": {"p": f"1 - 0.9 * {join_terms(' * ', '(1 - strength * c{i}::INT)', count)}"}}
    fitted = open_plant(count, attributes, rows, parameters={"strength": 0.5}).learn(tmp_path / "fitted.yaml")

    def compute_log_likelihood(strength):
        survival = (
            0.9 * (1 - strength) ** observed.sum(axis=1) * compute_survival(range(hidden_count), lambda _: 1 - strength)
        )
        return np.log(np.where(stops, 1 - survival, survival)).sum()

    # The prior moves the estimate slightly.
    assert fitted.value.iloc[0] == pytest.approx(max(np.arange(0.01, 1, 0.001), key=compute_log_likelihood), abs=0.02)
