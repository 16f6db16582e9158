"""Generation of random attributes for a schema, with overrides in subclasses."""

from oracle.case import Attribute
from oracle.catalog import Term, TermCatalog, TypedPath
from oracle.expressions import AttributeRead, CaseExpression, Constant, Path, apply_operator
from oracle.instances import InstanceIndex
from oracle.random_distributions import CpdGenerator
from oracle.random_expressions import ExpressionGenerator, coalesce_term
from oracle.values import BOOLEAN, make_decimals, make_levels

_NAMES = ("smart", "busy", "grade", "mood", "risk", "skill", "wear", "luck")
# No list of texts is in alphabetical order, so a comparison by spelling gives a wrong answer.
_STATES = {
    "boolean": [BOOLEAN],
    "numeric": [(0, 1, 2), (0, 1, 2), (0, 1, 2, 3), (0, 1), (-1, 0, 1), (1, 2, 4)],
    "decimal": [make_decimals("0.1", "0.2", "0.3"), make_decimals("2.4", "3", "3.3"), make_decimals("-0.5", "2.5")],
    "text": [
        make_levels("C", "B", "A"),
        make_levels("low", "mid", "high"),
        make_levels("C+", "B+", "A"),
        make_levels("wet", "dry"),
    ],
}


def add_attributes(rng, features, case):
    """Add random attributes to `case` and return their catalog. The caller must check for cycles caused by self
    references.
    """
    catalogue = TermCatalog(case, features)
    owners = case.list_root_classes() + rng.choices(case.list_root_classes(), k=rng.randint(1, 3))
    # Mostly parents before children, but an aggregate needs some of the children's attributes to come first.
    owners.sort(
        key=lambda root: case.list_root_classes().index(root) + rng.gauss(0, 1.5 if features.aggregates else 0.7)
    )
    plans = [
        (root, name, _choose_definers(rng, case, root), _choose_states(rng, features, is_first=not position))
        for position, (root, name) in enumerate(zip(owners, rng.sample(_NAMES, len(owners)), strict=True))
    ]
    for position, (root, name, definers, states) in enumerate(plans):
        for definer in definers:
            expressions = _make_expression_generator(
                rng, catalogue, definer, _list_recursive_terms(catalogue, root, plans[position:])
            )
            if states is None and len(definers) == 1 and not expressions.is_empty:
                term = _generate_computed_term(expressions)
                attribute = Attribute(None, value=term.expression)
            else:
                states = states or BOOLEAN
                term, attribute = Term(None, states, closed=True), generate_attribute(expressions, states)
            case.classes[definer].attributes[name] = attribute
        catalogue.attributes[root][name] = term._replace(nullable=term.nullable or root not in definers)
    return catalogue


def _choose_states(rng, features, is_first):
    """Return a random domain, or None for a `value` attribute that declares no states."""
    if features.values and not is_first and rng.random() < (0.35 if features.aggregates else 0.2):
        return None
    return rng.choice(_STATES[rng.choice([*features.states, features.states[0]])])


def _choose_definers(rng, case, root):
    """Choose the classes of a hierarchy that define one attribute. Two of them share instances only if one extends the
    other.
    """
    subclasses = case.list_hierarchy(root)[1:]
    definers = [rng.choice(subclasses) if subclasses and rng.random() < 0.3 else root]
    members = InstanceIndex(case).members

    def has_conflict(first, second):
        return (
            first not in case.get_ancestors(second)
            and second not in case.get_ancestors(first)
            and members[first].keys() & members[second]
        )

    for name in subclasses:
        if name not in definers and rng.random() < 0.45 and not any(has_conflict(name, other) for other in definers):
            definers.append(name)
    return definers


def _list_recursive_terms(catalogue, root, plans):
    """Return the terms by which an attribute may read itself, or a later attribute, through a self reference."""
    paths = catalogue.list_single_valued_paths(TypedPath(Path(), root), min(2, catalogue.features.longest_chain))[1:]
    return [
        Term(AttributeRead(name, route.path), states, nullable=True, closed=True)
        for route in paths
        for owner, name, _, states in plans
        if states and route.target_class == owner == root
    ]


def _make_expression_generator(rng, catalogue, owner, extra_terms):
    start = TypedPath(Path(), owner)
    multivalued_paths = catalogue.multivalued_paths(start)
    if not catalogue.features.tree_shaped and rng.random() < 0.25:
        multivalued_paths += catalogue.list_class_paths()
    return ExpressionGenerator(
        rng,
        catalogue,
        catalogue.list_single_valued_paths(start, catalogue.features.longest_chain),
        multivalued_paths,
        extra_terms,
    )


def _generate_computed_term(expressions):
    if expressions.multivalued_paths and expressions.draw_bool(0.7):
        term = expressions.generate_aggregate()
    elif expressions.features.tree_shaped or expressions.draw_bool(0.5):
        term = expressions.generate_condition()
    else:
        term = expressions.generate_number() if expressions.draw_bool(0.8) else expressions.generate_term()
    return term._replace(closed=False)


def generate_attribute(expressions, states):
    if expressions.is_empty or not expressions.features.values or expressions.draw_bool(0.85):
        return Attribute(states, CpdGenerator(expressions, states).generate_cases())
    if states is BOOLEAN:
        return Attribute(states, value=coalesce_term(expressions.generate_condition(), False))
    if states == (0, 1, 2):
        indicators = [apply_operator("int", coalesce_term(expressions.generate_condition(0), False)) for _ in range(2)]
        return Attribute(states, value=apply_operator("+", *indicators))
    *results, otherwise = map(Constant, expressions.rng.sample(states, len(states)))
    return Attribute(
        states,
        value=CaseExpression(
            tuple((expressions.generate_condition(0).expression, result) for result in results), otherwise
        ),
    )
