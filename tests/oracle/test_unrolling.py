"""The open-world oracle matches closed-form results, and its generator covers the model language."""

import math
import re

import pytest

from oracle.case import Attribute, Case, Class, Edits, Reference, Table
from oracle.distributions import Bernoulli, Categorical
from oracle.enumeration import EnumerationOracle
from oracle.expressions import (
    AGGREGATES,
    Aggregate,
    AttributeRead,
    Constant,
    Path,
    apply_operator,
    if_else,
    parse_chain,
)
from oracle.features import Features
from oracle.generator import CaseGenerator
from oracle.open_world.families import FAMILIES
from oracle.open_world.fills import AmongFill, ConditionalFill, GenericFill, NoneFill, PathFill
from oracle.open_world.fixed_point import Interface, TruncatedOracle, compute_fixed_point
from oracle.open_world.problems import generate_problem
from oracle.open_world.recursive import RECURSIVE_FAMILIES, generate_recursive_problem
from oracle.open_world.unrolling import UnrollingOracle
from oracle.runner import Answer, assert_bounded
from oracle.serialization import write_case
from oracle.values import BOOLEAN


def make_bernoulli(probability):
    return Attribute(cases=((None, Bernoulli(Constant(probability))),))


def make_conditional_bernoulli(chain, if_true, if_false):
    return Attribute(cases=((None, Bernoulli(if_else(parse_chain(chain), if_true, if_false))),))


def make_uniform(*states):
    return Attribute(states, ((None, Categorical(dict.fromkeys(states, Constant(1)), is_weights=True)),))


def build_case(rows=(), **classes):
    """Build a `Case` from `classes`. `rows` maps a class name to its rows, whose keys count from 1."""
    for name in rows:
        classes[name].table, classes[name].key = name, ()
    return Case(classes, {name: Table({}, rows[name]) for name in rows})


def parse_read(text):
    """Parse a slot chain such as `Pet.1.vet.kind` or `x.kind`. A trailing dot selects the reference itself."""
    start, *links, name = text.split(".")
    key = (int(links.pop(0)),) if links and links[0].isdigit() else None
    return AttributeRead(name or None, Path(tuple(links), start, key))


def build_aggregate(function, text):
    return Aggregate(function, parse_read(text).path, parse_read(text))


def compute_true_probability(oracle, expression):
    return oracle.compute_distribution(parse_read(expression) if isinstance(expression, str) else expression).get(
        "true", 0
    )


def build_clinic_case(fill, pets, vets=({}, {})):
    return build_case(
        {"Vet": list(vets), "Pet": pets},
        Vet=Class(attributes={"kind": make_bernoulli(0.5)}),
        Locum=Class(extends="Vet", attributes={"kind": make_bernoulli(0.1)}),
        Pet=Class(
            references={"vet": Reference("Vet", ("vet_id",), "pets", fill=fill)},
            attributes={"stray": make_bernoulli(0.25), "calm": make_conditional_bernoulli("vet.kind", 0.8, 0.2)},
        ),
    )


def test_each_null_key_gets_distinct_generic_instance():
    oracle = UnrollingOracle(build_clinic_case(GenericFill(), [{"calm": True}, {}]))
    assert [compute_true_probability(oracle, chain) for chain in ("Pet.1.vet.kind", "Pet.2.vet.kind")] == pytest.approx(
        [0.8, 0.5]
    )


def test_generic_instance_exists_without_key_and_has_owner_in_inverse():
    oracle = UnrollingOracle(build_clinic_case(GenericFill(), [{}, {}]))
    assert oracle.compute_distribution(parse_read("Pet.1.vet.")) == {"NULL": 1}
    assert oracle.compute_distribution(apply_operator("is null", parse_read("Pet.1.vet."))) == {"false": 1}
    assert oracle.compute_distribution(build_aggregate("count", "Pet.1.vet.pets.")) == {"1": 1}


def test_same_as_shares_the_instance():
    oracle = UnrollingOracle(build_clinic_case(PathFill(Path((), "Vet", (2,))), [{"calm": True}, {}]))
    assert compute_true_probability(oracle, "Pet.2.calm") == pytest.approx(0.8 * 0.8 + 0.2 * 0.2)
    assert oracle.compute_distribution(build_aggregate("count", "Vet.2.pets.")) == {"2": 1}


def test_cases_mix_their_fills():
    oracle = UnrollingOracle(
        build_clinic_case(ConditionalFill(((parse_chain("stray"), NoneFill()), (None, GenericFill("Locum")))), [{}])
    )
    assert oracle.compute_distribution(parse_read("Pet.1.vet.kind")) == pytest.approx(
        {"NULL": 0.25, "true": 0.075, "false": 0.675}
    )


def test_among_weighs_uncertain_candidates():
    fill = AmongFill(Path(start="Vet"), if_else(parse_read("candidate.kind"), 3, 1))
    oracle = UnrollingOracle(build_clinic_case(fill, [{}], vets=[{"kind": True}, {}]))
    assert oracle.compute_distribution(build_aggregate("count", "Vet.1.pets.")) == pytest.approx(
        {"1": 0.625, "0": 0.375}
    )


def test_distinct_covers_stored_keys():
    oracle = UnrollingOracle(
        build_clinic_case(AmongFill(Path(start="Vet"), distinct=True), [{"vet_id": 2}, {}], vets=[{}, {}, {}])
    )
    assert oracle.compute_distribution(parse_read("Pet.2.vet.")) == pytest.approx({"1": 0.5, "3": 0.5})


def test_a_new_instance_joins_the_inverse_of_a_reference_that_is_set():
    edits = Edits(new={"x": "Pet"}, do={parse_read("x.vet"): 1}, given=[parse_read("x.calm")])
    oracle = UnrollingOracle(build_clinic_case(None, [{"vet_id": 1}]), edits)
    assert compute_true_probability(oracle, "Vet.1.kind") == pytest.approx(0.8)
    assert oracle.compute_distribution(build_aggregate("count", "Vet.1.pets.")) == {"2": 1}


def test_do_affects_only_one_generic_instance():
    oracle = UnrollingOracle(build_clinic_case(GenericFill(), [{}, {}]), Edits(do={parse_read("Pet.1.vet.kind"): True}))
    assert [compute_true_probability(oracle, chain) for chain in ("Pet.1.calm", "Pet.2.calm")] == pytest.approx(
        [0.8, 0.5]
    )


def build_nest_case(eggs):
    return build_case(
        {"Nest": [{}], "Egg": eggs},
        Nest=Class(
            references={"eggs": Reference("Egg", inverse="nest", count=parse_chain("size"))},
            attributes={"size": make_uniform(0, 1, 2, 3)},
        ),
        Egg=Class(
            references={"nest": Reference("Nest", ("nest_id",), "eggs")}, attributes={"warm": make_bernoulli(0.5)}
        ),
    )


def test_an_uncertain_count_mixes_binomials():
    expected = {str(k): sum(math.comb(n, k) / 2**n for n in range(4)) / 4 for k in range(4)}
    assert UnrollingOracle(build_nest_case([])).compute_distribution(
        build_aggregate("count_if", "Nest.1.eggs.warm")
    ) == pytest.approx(expected)


def test_listed_rows_are_first_fillers_and_bound_count_from_below():
    oracle = UnrollingOracle(build_nest_case([{"nest_id": 1, "warm": True}, {"nest_id": 1, "warm": False}]))
    assert oracle.compute_distribution(build_aggregate("count_if", "Nest.1.eggs.warm")) == pytest.approx(
        {"1": 0.75, "2": 0.25}
    )


def test_an_owner_is_the_first_filler_so_the_count_is_not_0():
    oracle = UnrollingOracle(build_nest_case([{}]))
    assert oracle.compute_distribution(build_aggregate("count", "Egg.1.nest.eggs.")) == pytest.approx(
        dict.fromkeys("123", 1 / 3)
    )


def test_a_generic_owner_of_fillers_is_conditioned_on_its_count():
    case = build_nest_case([{}])
    sizes = ((parse_chain("big"), Categorical({0: Constant(1), 1: Constant(3)}, is_weights=True)),)
    sizes += ((None, Categorical({0: Constant(3), 1: Constant(1)}, is_weights=True)),)
    case.classes["Nest"].attributes = {"big": make_bernoulli(0.5), "size": Attribute((0, 1), sizes)}
    assert compute_true_probability(UnrollingOracle(case), "Egg.1.nest.big") == pytest.approx(0.75)


def test_a_stored_key_is_evidence_about_its_weight():
    fill = AmongFill(Path(start="Vet"), if_else(parse_read("candidate.kind"), 3, 1))
    oracle = UnrollingOracle(build_clinic_case(fill, [{"vet_id": 2}], vets=[{"kind": True}, {}]))
    assert compute_true_probability(oracle, "Vet.2.kind") == pytest.approx(0.5 / (0.5 + 0.25))


def test_next_and_previous_are_mutual_inverses():
    references = {"next": Reference("Day", inverse="previous"), "previous": Reference("Day", inverse="next")}
    case = build_case(Day=Class(references=references, attributes={"wet": make_bernoulli(0.3)}))
    oracle = UnrollingOracle(case, Edits(new={"x": "Day"}, given=[parse_read("x.wet")]))
    assert [
        compute_true_probability(oracle, chain) for chain in ("x.next.previous.wet", "x.next.next.wet")
    ] == pytest.approx([1, 0.3])


def test_bound_fillers_share_their_input():
    lamps = {name: Reference("Lamp", bind={"fed": parse_chain("live")}) for name in ("left", "right")}
    case = build_case(
        Lamp=Class(attributes={"fed": Attribute(), "lit": make_conditional_bernoulli("fed", 0.5, 0)}),
        Room=Class(references=lamps, attributes={"live": make_bernoulli(0.2)}),
    )
    assert (
        compute_true_probability(
            UnrollingOracle(case, Edits(new={"x": "Room"}, given=[parse_read("x.left.lit")])), "x.right.lit"
        )
        == 0.5
    )


def test_observed_subclass_attribute_implies_membership():
    case = build_case(
        {"Bird": [{"dives": False}, {}]},
        Bird=Class(attributes={"swims": make_bernoulli(0.4)}),
        Duck=Class(extends="Bird", where=parse_chain("swims"), attributes={"dives": make_bernoulli(0.5)}),
    )
    oracle = UnrollingOracle(case)
    assert compute_true_probability(oracle, "Bird.1.swims") == pytest.approx(1)
    assert oracle.compute_distribution(parse_read("Bird.2.dives")) == pytest.approx(
        {"NULL": 0.6, "true": 0.2, "false": 0.2}
    )


@pytest.mark.parametrize("seed", range(10))
def test_closed_world_unrolling_matches_enumeration(seed):
    features = Features(aggregates=tuple(AGGREGATES), distributions=("chance", "weights"), edits=("given", "do"))
    generator = CaseGenerator(seed, features._replace(self_references=True, most_worlds=100))
    targets, edits = generator.targets(), generator.edits()
    result = UnrollingOracle(generator.case, edits).query(targets)
    for variable, expected in EnumerationOracle(generator.case, edits).query(targets).items():
        assert result[variable] == pytest.approx(
            {state: probability for state, probability in expected.items() if probability}
        )


def build_recursive_oracle(attribute, reference_names, outputs, edits=None, reached=()):
    case = build_case(
        Day=Class(
            references={reference_name: Reference("Day") for reference_name in reference_names},
            attributes={"wet": attribute},
        )
    )
    interfaces = {"Day": Interface(dict.fromkeys(map(parse_chain, outputs), BOOLEAN), {})}
    return TruncatedOracle(
        case, edits or Edits(new={"x": "Day"}), interfaces, compute_fixed_point(case, interfaces), reached
    )


def test_a_chain_starts_from_its_stationary_distribution():
    edits, earlier = Edits(new={"x": "Day"}, given=[parse_read("x.wet")]), parse_read("x.a.a.wet")
    oracle = build_recursive_oracle(make_conditional_bernoulli("a.wet", 0.6, 0.2), "a", ["wet"], edits, [earlier.path])
    assert oracle.evidence == pytest.approx(1 / 3, abs=1e-13)
    assert compute_true_probability(oracle, earlier) == pytest.approx(0.6 * 0.6 + 0.4 * 0.2, abs=1e-13)


def test_a_second_order_chain_can_be_two_interleaved_ones():
    oracle = build_recursive_oracle(make_conditional_bernoulli("a.a.wet", 0.6, 0.2), "a", ["wet", "a.wet"])
    assert compute_true_probability(
        oracle, apply_operator("and", parse_read("x.wet"), parse_read("x.a.wet"))
    ) == pytest.approx(1 / 9, abs=1e-13)


def test_a_tree_solves_a_quadratic():
    rule = Attribute(
        cases=((None, Bernoulli(if_else(apply_operator("and", parse_chain("a.wet"), parse_chain("b.wet")), 0.7, 0.2))),)
    )
    assert compute_true_probability(build_recursive_oracle(rule, "ab", ["wet"]), "x.wet") == pytest.approx(
        1 - math.sqrt(0.6), abs=1e-13
    )


def test_a_chain_that_alternates_has_no_fixed_point():
    with pytest.raises(ValueError, match="never forgets"):
        build_recursive_oracle(make_conditional_bernoulli("a.wet", 0, 1), "a", ["wet"])


@pytest.mark.parametrize(
    "answer", [Answer(0.3, 0.01, "bounded"), Answer(0.5, 0.2, "bounded"), Answer(0.5, 0, "sampled")]
)
def test_assert_bounded_rejects_wrong_or_loose_bounds(answer):
    with pytest.raises(AssertionError):
        assert_bounded({"x": {"true": answer}}, {"x": {"true": 0.5}}, 0.1)


@pytest.mark.parametrize("family", RECURSIVE_FAMILIES)
def test_recursive_problem_is_deterministic_and_normalized(family):
    expected = generate_recursive_problem(family, 0).expected
    assert expected == generate_recursive_problem(family, 0).expected
    assert [sum(distribution.values()) for distribution in expected.values()] == pytest.approx([1] * len(expected))


def test_random_problems_cover_model_language(tmp_path):
    problems = [generate_problem(family, seed) for family in FAMILIES for seed in range(9)]
    text = "".join(
        f"{write_case(problem.case, tmp_path / str(index)).read_text()}"
        f"{problem.edits.to_keywords()}{list(problem.expected)}"
        for index, problem in enumerate(problems)
    )
    required_patterns = [
        "generic Visitor",
        "fill: 'Place",
        "bind:",
        "count:",
        "among: host",
        "candidate",
        "distinct",
        "FILTER",
    ]
    required_patterns += ["'new'", "'do'", "'given'", "where:", *(rf"\b{function}\(" for function in AGGREGATES)]
    assert [pattern for pattern in required_patterns if not re.search(pattern, text)] == []
    answers = [answer for problem in problems for answer in problem.expected.values()]
    assert sum(len(answer) > 1 for answer in answers) > 0.6 * len(answers)
