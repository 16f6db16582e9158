"""Seeded recursive models, each with a query and its expected result.

Every recursive CPD ignores its parents with enough probability that any method of propagating error bounds converges.
The name of a family's function is its key in `RECURSIVE_FAMILIES` and part of the random seed.
"""

from fractions import Fraction
from functools import reduce
from itertools import product
from random import Random

from oracle.case import Attribute, Case, Class, Edits, Reference, Table
from oracle.distributions import Categorical
from oracle.expressions import AttributeRead, Constant, Path, apply_operator, make_joint, parse_chain
from oracle.open_world.fills import GenericFill
from oracle.open_world.fixed_point import Interface, TruncatedOracle, compute_fixed_point
from oracle.open_world.problems import OracleProblem
from oracle.random_distributions import generate_probabilities
from oracle.values import BOOLEAN, choose_sql_type, make_levels, to_cell


def _generate_states(rng, max_count):
    count = rng.randint(2, max_count)
    return rng.choice([tuple(range(1, count + 1)), make_levels(*"QDKAZ"[:count]), *[BOOLEAN] * (count == 2)])


def _generate_attribute(rng, states, parents, memory=1):
    """Generate an attribute that ignores its parents with probability 1 - `memory`. `parents` maps slot chains to their
    states.
    """
    common, cases = generate_probabilities(rng, len(states), False), []
    for values in product(*parents.values()):
        conditional = generate_probabilities(rng, len(states), memory < 1)
        probabilities = [
            Constant((1 - memory) * common_probability + memory * conditional_probability)
            for common_probability, conditional_probability in zip(common, conditional, strict=True)
        ]
        tests = [apply_operator("=", parse_chain(chain), value) for chain, value in zip(parents, values, strict=True)]
        test = reduce(lambda left, right: apply_operator("and", left, right), tests) if tests else None
        cases.append((test, Categorical(dict(zip(states, probabilities, strict=True)))))
    return Attribute(states, (*cases[:-1], (None, cases[-1][1])))


def _generate_hidden_state_class(rng, states, parents, memory, **references):
    """Generate a class with a latent `trait` that depends on `parents`, and a `sign` that depends on `trait`."""
    attributes = {
        "trait": _generate_attribute(rng, states, parents, Fraction(memory)),
        "sign": _generate_attribute(rng, BOOLEAN, {"trait": states}),
    }
    return Class(references=references, attributes=attributes)


def _make_trait_interface(states, **inputs):
    return Interface({parse_chain("trait"): states}, inputs)


def chain(rng):
    states = _generate_states(rng, 5)
    day = _generate_hidden_state_class(rng, states, {"previous.trait": states}, "0.7", previous=Reference("Day"))
    return Case({"Day": day}), {"Day": _make_trait_interface(states)}


def second_order(rng):
    states = _generate_states(rng, 3)
    parents = {"previous.trait": states, "previous.previous.trait": states}
    day = _generate_hidden_state_class(rng, states, parents, "0.4", previous=Reference("Day"))
    return Case({"Day": day}), {
        "Day": Interface({parse_chain("trait"): states, parse_chain("previous.trait"): states}, {})
    }


def tree(rng):
    states = _generate_states(rng, 3)
    parents = {"mother.trait": states, "father.trait": states}
    person = _generate_hidden_state_class(
        rng, states, parents, "0.4", mother=Reference("Person"), father=Reference("Person")
    )
    return Case({"Person": person}), {"Person": _make_trait_interface(states)}


def mutual(rng):
    hens, eggs = _generate_states(rng, 3), _generate_states(rng, 4)
    hen = _generate_hidden_state_class(rng, hens, {"origin.trait": eggs}, "0.8", origin=Reference("Egg"))
    egg = _generate_hidden_state_class(rng, eggs, {"layer.trait": hens}, "0.8", layer=Reference("Hen"))
    return Case({"Hen": hen, "Egg": egg}), {"Hen": _make_trait_interface(hens), "Egg": _make_trait_interface(eggs)}


def passed_down(rng):
    """The first instance samples an input, which `bind` passes to all others, unchanged or negated at each level."""
    states, bound_value = (
        _generate_states(rng, 3),
        rng.choice([parse_chain("warm"), apply_operator("not", parse_chain("warm"))]),
    )
    previous = Reference("Day", bind={"warm": bound_value})
    day = _generate_hidden_state_class(
        rng, states, {"previous.trait": states, "warm": BOOLEAN}, "0.6", previous=previous
    )
    day.attributes["warm"] = _generate_attribute(rng, BOOLEAN, {})
    return Case({"Day": day}), {"Day": _make_trait_interface(states, warm=BOOLEAN)}


def pedigree(rng):
    """Rows, some of them observed, whose NULL parents are generic."""
    states, links = _generate_states(rng, 2), ["mother", "father"][: rng.randint(1, 2)]
    references = {link: Reference("Person", (f"{link}_id",), fill=GenericFill()) for link in links}
    parents = {f"{link}.trait": states for link in links}
    person = _generate_hidden_state_class(rng, states, parents, "0.4" if len(links) > 1 else "0.7", **references)
    person.table = "person"
    rows = [{"id": key, "sign": rng.choice([None, False, True])} for key in range(1, rng.randint(3, 4))]
    for row, link in product(rows[1:], links):
        row[f"{link}_id"] = rng.choice([None, *range(1, row["id"])])
    rows[-1] |= {"mother_id": 1, "sign": rng.choice(BOOLEAN)}
    columns = dict.fromkeys(["id", *(f"{link}_id" for link in links)], "INTEGER") | {"sign": "BOOLEAN"}
    if rng.random() < 0.3:
        columns["trait"], rng.choice(rows)["trait"] = choose_sql_type(rng, states), to_cell(rng.choice(states))
    return Case({"Person": person}, {"person": Table(columns, rows)}), {"Person": _make_trait_interface(states)}


RECURSIVE_FAMILIES = {family.__name__: family for family in (chain, second_order, tree, mutual, passed_down, pedigree)}


def generate_recursive_problem(family, seed, for_infer=False):
    """Generate a problem of `family`. Only "pedigree" has rows, which `for_infer` requires."""
    rng = Random(f"{family} {seed} {for_infer}")
    case, interfaces = RECURSIVE_FAMILIES[family](rng)
    tables, class_name = compute_fixed_point(case, interfaces), rng.choice(list(case.classes))
    if for_infer:
        oracle = TruncatedOracle(case, Edits(), interfaces, tables)
        return OracleProblem(case, Edits(), [], oracle.compute_marginals(), oracle)
    starts = [Path((), class_name, (row["id"],)) for table in case.tables.values() for row in table.rows]
    edits = Edits(new={} if starts else {"x": class_name})
    # The whole query lies along one line of ancestors, which keeps the enumeration small.
    paths, class_names = [rng.choice(starts or [Path(start="x")])], [class_name]
    for _ in range(1 if starts else 2):
        link, reference = rng.choice(list(case.classes[class_names[-1]].references.items()))
        paths.append(paths[-1].append_links(link))
        class_names.append(reference.to)
    states = {
        AttributeRead(name, path): attribute.states
        for path, path_class in zip(paths, class_names, strict=True)
        for name, attribute in case.classes[path_class].attributes.items()
    }
    first, second, third, *others = rng.sample(list(states), len(states))
    edits.given = [apply_operator("=", target, rng.choice(states[target])) for target in others[: rng.randint(0, 2)]]
    if rng.random() < 0.25:
        edits.do[third] = rng.choice(states[third])
    targets = [first, second, make_joint(first, third)][: rng.randint(1, 3)]
    oracle = TruncatedOracle(case, edits, interfaces, tables, paths)
    if not oracle.worlds:
        return generate_recursive_problem(family, f"{seed}+")
    return OracleProblem(case, edits, targets, oracle.query(targets), oracle)
