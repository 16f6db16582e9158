"""On random open-world models, scenarios and simulated rows agree with the unrolled model."""

import math
from collections import defaultdict
from dataclasses import replace
from random import Random

import pandas as pd
import pytest

from oracle.expressions import AttributeRead, Constant, apply_operator, make_joint
from oracle.open_world.families import FAMILIES
from oracle.open_world.problems import generate_problem
from oracle.open_world.unrolling import UnrollingOracle
from oracle.runner import EXACT_TOLERANCE, CaseRunner, get_seeds
from oracle.values import format_label

COLUMNS = ["scenario", "action", "class", "key", "attribute", "value"]


def list_free_variables(problem):
    """Return `(read, states)` for each stochastic row attribute that is neither observed nor intervened on."""
    population = problem.truth.population
    return [
        (AttributeRead.of(row.kind, row.key, name), attribute.states)
        for row in population.list_all_rows()
        for name, attribute in problem.case.classes[row.kind].attributes.items()
        if attribute.cases and (row, name) not in problem.truth.observed | population.forced
    ]


def generate_scenarios(problem, rng):
    """Yield each scenario line with the equivalent case and edits."""
    case, edits, variables = problem.case, problem.edits, list_free_variables(problem)
    for read, states in rng.sample(variables, min(2, len(variables))):
        state = rng.choice(states)
        line_fields = (read.path.start, format_label(*read.path.key), read.name, format_label(state))
        yield (
            ("observe", *line_fields),
            case,
            replace(edits, given=[*edits.given, apply_operator("=", read, Constant(state))]),
        )
        yield ("do", *line_fields), case, replace(edits, do=edits.do | {read: state})
    for row, name in list(problem.truth.observed)[:1]:
        edited = case.copy()
        cells = next(candidate for candidate in edited.get_table(row.kind).rows if (candidate["id"],) == row.key)
        cells.update({column: None for column in (name, f"{name}_seen") if column in cells})
        yield ("forget", row.kind, format_label(*row.key), name, None), edited, edits


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"whatif{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", FAMILIES)
def test_scenarios_match_unrolling_of_edited_model(family, seed, tmp_path):
    problem, rng = generate_problem(family, seed, for_infer=True), Random(seed)
    population = problem.truth.population
    reads = [
        AttributeRead.of(row.kind, row.key, name)
        for row in population.list_all_rows()
        for name in population.attribute_names[row.kind]
    ]
    scenarios = {f"s{index}": scenario for index, scenario in enumerate(generate_scenarios(problem, rng))}
    if not scenarios:
        pytest.skip("the rows have no attribute to edit")
    targets = rng.sample(reads, min(3, len(reads)))
    baseline = UnrollingOracle(problem.case, problem.edits).query(targets)
    with CaseRunner(problem.case, tmp_path, f"{family} {seed}").annotate_failures() as trial:
        lines = pd.DataFrame([(name, *line) for name, (line, *_) in scenarios.items()], columns=COLUMNS)
        lines.to_csv(path := tmp_path / "scenarios.csv", index=False)
        rows_by_scenario = defaultdict(list)
        for row in trial.whatif(str(path), targets, problem.edits):
            rows_by_scenario[row.scenario].append(row)
        for name, (line, case, edits) in scenarios.items():
            oracle = UnrollingOracle(case, edits)
            assert {row.method for row in rows_by_scenario[name]} == {"exact" if oracle.worlds else "impossible"}, line
            if not oracle.worlds:
                continue
            expected = oracle.query(targets)
            listed = {(row.variable, row.state) for row in rows_by_scenario[name]}
            assert listed >= {(variable, state) for variable in expected for state in expected[variable]}, line
            for row in rows_by_scenario[name]:
                before, after = (marginals[row.variable].get(row.state, 0) for marginals in (baseline, expected))
                expected_values = pytest.approx((before, after, after - before), abs=EXACT_TOLERANCE)
                assert (row.baseline, row.probability, row.delta) == expected_values, (line, row)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"simulate{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", FAMILIES)
def test_simulated_rows_match_joint_probabilities(family, seed, tmp_path):
    problem = generate_problem(family, seed, for_infer=True)
    oracle, rows = problem.truth, problem.truth.population.list_all_rows()
    oracle.search.budget = math.inf
    class_name = Random(seed).choice(rows).kind
    names = ["id", *list(problem.case.classes[class_name].attributes)[-2:]]
    expected = {
        state: probability
        for key in oracle.population.rows(class_name)
        for state, probability in oracle.compute_distribution(
            make_joint(*(AttributeRead.of(class_name, key, name) for name in names))
        ).items()
    }
    with CaseRunner(problem.case, tmp_path, f"{family} {seed}").annotate_failures() as trial:
        result = trial.simulate(f'SELECT {", ".join(names)} FROM "{class_name}"', problem.edits, worlds=3000)
        assert result.keys() <= expected.keys(), "a row that no possible world gives"
        for state, probability in expected.items():
            frequency, error = result.get(state, (0, 0.002))
            assert abs(frequency - probability) <= 3 * error + EXACT_TOLERANCE, state
