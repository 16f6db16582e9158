"""On random open-world models, `explain` matches leave-one-out inference on the unrolled network."""

import math
import re
from dataclasses import replace

import pytest
from pytest import approx

import prmdb
from explain.test_random_explanations import compute_entropy, format_variable_name
from oracle.expressions import AttributeRead, Path, make_joint
from oracle.open_world.families import FAMILIES
from oracle.open_world.problems import generate_problem
from oracle.open_world.unrolling import UnrollingOracle
from oracle.runner import EXACT_TOLERANCE, CaseRunner, get_seeds
from prmdb_datasets import diagnosis

INTERNAL_NAME_PATTERN = re.compile(
    r"\.key\b|candidates for|terms? of|the choice of|weight (of|in)|chosen weight|[─←][A-Z]"
)


def compute_leave_one_out(case, target, edits, oracle):
    problems = {}
    for row, name in oracle.observed:
        edited = case.copy()
        cells = next(table_row for table_row in edited.get_table(row.kind).rows if (table_row["id"],) == row.key)
        cells.update({column: None for column in (name, f"{name}_seen") if column in cells})
        problems[format_variable_name((row.kind, row.key, name))] = edited, edits
    for row, stored_key in oracle.get_informative_keys():
        (referenced_row,) = oracle.population.follow_link(row, stored_key.link, {})
        do = edits.do | {AttributeRead.of(row.kind, row.key, stored_key.link): referenced_row.key[0]}
        problems[format_variable_name((row.kind, row.key, stored_key.link))] = case, replace(edits, do=do)
    for condition in edits.given:
        problems[f"--given {condition}"] = (
            case,
            replace(edits, given=[other_condition for other_condition in edits.given if other_condition != condition]),
        )
    return {name: UnrollingOracle(*problem).compute_distribution(target) for name, problem in problems.items()}


def compute_mutual_information(oracle, *pair):
    first_entropy, second_entropy, joint_entropy = (
        compute_entropy(oracle.compute_distribution(expression)) for expression in (*pair, make_joint(*pair))
    )
    return first_entropy + second_entropy - joint_entropy


def parse_chain(name):
    """Return the oracle's expression for a name such as `Row[1].part.attribute`, or `x.attribute` of `--new`."""
    start, key, chain = re.fullmatch(r"(\w+)(?:\[(.+)\])?\.(.+)", name).groups()
    *links, attribute = chain.split(".")
    return AttributeRead(attribute, Path(tuple(links), start, key and (int(key) if key.isdigit() else key.strip("'"),)))


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"reasons{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", FAMILIES)
def test_explanations_and_assignments_equal_unrolling(family, seed, tmp_path):
    case, edits, targets, expected, oracle = generate_problem(family, seed)
    oracle.search.budget = math.inf
    scalar_targets = [candidate for target in targets for candidate in oracle._expand_target(target)]
    target = min(scalar_targets, key=lambda candidate: max(expected[str(candidate)].values()) > 1 - EXACT_TOLERANCE)
    baseline, rows = expected[str(target)], oracle.population.list_all_rows()
    with CaseRunner(case, tmp_path, f"{family} {seed}").annotate_failures() as trial:
        frame = prmdb.open(trial.model).explain(str(target), top=10_000, **edits.to_keywords())
        assert not [note for note in frame.attrs["notes"] if "Not ranked" in note or "not known" in note]
        without, next_rows = (frame[frame.kind == kind] for kind in ("without", "next"))
        leave_one_out = compute_leave_one_out(case, target, edits, oracle)
        assert set(without.variable) <= leave_one_out.keys()
        for name, distribution in leave_one_out.items():
            deltas = without[without.variable == name].set_index("state").delta
            for state in {*baseline, *distribution, *deltas.index}:
                delta = distribution.get(state, 0) - baseline.get(state, 0)
                assert deltas.get(state, 0) == approx(delta, abs=EXACT_TOLERANCE), (name, state)

        reads = {
            format_variable_name((row.kind, row.key, name)): AttributeRead.of(row.kind, row.key, name)
            for row in rows
            for name in oracle.population.attribute_names[row.kind]
        }
        listed = next_rows.set_index("variable").bits
        reads |= {name: parse_chain(name) for name in listed.index if name.count(".") > 1}
        for name, read in reads.items():
            bits = compute_mutual_information(oracle, target, read)
            # An unlisted variable is independent of the target, is the target, or is an alias of a listed variable.
            allowed_bits = [listed[name]] if name in listed else [0, compute_entropy(baseline), *listed]
            assert any(abs(bits - allowed_value) <= EXACT_TOLERANCE for allowed_value in allowed_bits), name
        assert not [path for path in frame.path.dropna() if INTERNAL_NAME_PATTERN.search(path)]

        pair = [target, *(candidate for candidate in scalar_targets if str(candidate) != str(target))][:2]
        assignment = prmdb.open(trial.model).map(*map(str, pair), **edits.to_keywords())
        joint_distribution = oracle.compute_distribution(make_joint(*pair))
        assert joint_distribution[f"({', '.join(assignment.state)})"] == approx(
            max(joint_distribution.values()), abs=EXACT_TOLERANCE
        )


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"world{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", ["nested", "fill_cases", "types"])
def test_most_probable_world_with_generic_parts_equals_unrolling(family, seed, tmp_path):
    problems = (generate_problem(family, f"{seed} {attempt}") for attempt in range(100))
    case, edits, _, _, oracle = next(problem for problem in problems if len(problem[4].population.list_all_rows()) <= 2)
    oracle.search.budget = math.inf
    with CaseRunner(case, tmp_path, f"{family} {seed}").annotate_failures() as trial:
        assignment = prmdb.open(trial.model).map(**edits.to_keywords())
        joint_distribution = oracle.compute_distribution(make_joint(*map(parse_chain, assignment.variable)))
        expected = max(joint_distribution.values())
        assert joint_distribution[f"({', '.join(assignment.state)})"] == approx(expected, abs=EXACT_TOLERANCE)


STAFFING = """
classes:
  Professor:
    rows: [{id: ada}, {id: ben}]
    attributes:
      good: {p: 0.6}
  Course:
    rows: [{id: ml, liked: true}]
    references:
      professor: {to: Professor, fill: {among: Professor}}
      room: {to: Room}
    attributes:
      liked: {p: CASE WHEN professor.good AND room.warm THEN 0.9 ELSE 0.3 END}
  Room:
    attributes:
      warm: {p: 0.5}
"""


def test_paths_use_query_syntax_for_uncertain_references_and_generic_instances(open_model):
    paths = set(open_model(STAFFING).explain("Professor[ada].good").path.dropna())
    assert "Professor[ada].good ─professor→ Course[ml].liked" in paths
    assert "Professor[ada].good ─professor→ Course[ml].liked ← Course[ml].professor" in paths
    assert "Course[ml].room.warm → Course[ml].liked" in set(open_model(STAFFING).explain("Course[ml].room.warm").path)


def test_map_and_explain_name_the_faulty_part_of_the_diagnosis_demo(tmp_path):
    model = prmdb.open(diagnosis.MODEL, db=diagnosis.generate(tmp_path / "data.duckdb", computers=2))
    states = model.map().set_index("variable").state
    part_states = [states[f"Computer[1].drive.{chain}"] for chain in ("motor.seized", "cable.loose", "scratched")]
    assert part_states == ["true", "false", "false"]
    # An input is its owner's variable, and a hard drive is not a solid-state one.
    assert not {"Computer[1].drive.powered", "Computer[1].drive.worn_out"} & {*states.index}

    frame = model.explain("Computer[1].drive.motor.seized", given="Computer[1].fan.stalled")
    without = frame.query("variable == '--given Computer[1].fan.stalled' and state == 'true'")
    assert without.probability.item() == approx(0.586882, abs=1e-6)
    assert "Computer[1].drive.cable.loose" in {*frame.query("kind == 'next'").variable}


def test_map_leaves_out_unread_attributes_if_one_has_no_distribution(open_model):
    assignment = open_model(STAFFING + "      lit: {}\n      bright: {value: lit}\n").map()
    assert [name for name in assignment.variable if ".room." in name] == ["Course[ml].room.warm"]
    assert "left out" in assignment.attrs["notes"][-1]


def test_explain_ranks_real_attributes_of_a_generic_part(open_model):
    frame = open_model("""
classes:
  Machine:
    rows: [{id: 1}]
    references: {sensor: {to: Sensor, bind: {input: heat}}}
    attributes:
      heat: {p: {normal: 0, sd: 1}}
  Sensor:
    attributes:
      input: {type: real}
      first: {p: {normal: input, sd: 1}}
      second: {p: {normal: input, sd: 1}}
""").explain("Machine[1].heat", given="Machine[1].sensor.first = 2")
    rows = frame.set_index(["kind", "variable"])
    assert rows.delta["without", "Machine[1].sensor.first"] == approx(-1)
    assert rows.bits["next", "Machine[1].sensor.second"] == approx(math.log2(1.5) / 2)
