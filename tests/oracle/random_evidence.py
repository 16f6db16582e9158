"""Random observations, taken from one sampled world so that they are possible, and stored in every supported
encoding.
"""

import math

from oracle.distributions import Poisson
from oracle.enumeration import OracleNetwork
from oracle.expressions import make_lookup, parse_chain
from oracle.instances import get_rows_by_key
from oracle.values import choose_sql_type, to_cell


def add_observations(rng, catalogue):
    case, features = catalogue.case, catalogue.features
    network = OracleNetwork(case)
    world = network.sample_world(rng)
    observed = _choose_observed(rng, features, network, world)
    for root in case.list_root_classes():
        for name, term in catalogue.attributes[root].items():
            values = {variable.key: world[variable] for variable in observed if variable.attribute == name}
            _store_observations(rng, case, root, name, term, values)


def _choose_observed(rng, features, network, world):
    names = list(dict.fromkeys(variable.attribute for variable in world))
    rates = {name: rng.choice([0, 0, 0, 0.25, 0.5]) for name in names}
    observed = [
        variable for variable in world if rng.random() < rates[variable.attribute] and _is_storable(world[variable])
    ]
    free = [variable for variable in world if network.nodes[variable].is_free and variable not in observed]
    # Variables with few children tend to sort last, and so are observed first.
    child_counts = {variable: sum(variable in node.parents for node in network.nodes.values()) for variable in free}
    free.sort(key=lambda variable: rng.gauss(0, 1.5) - child_counts[variable])
    while math.prod(len(network.nodes[variable].attribute.states) for variable in free) > features.most_worlds:
        observed.append(free.pop())
    return observed


def _is_storable(value):
    return value is not None and (isinstance(to_cell(value), str) or value * 10_000 % 1 == 0)


def _store_observations(rng, case, root, name, term, values):
    definers = [class_name for class_name in case.list_hierarchy(root) if name in case.classes[class_name].attributes]
    attributes = [case.classes[class_name].attributes[name] for class_name in definers]
    table_class = definers[0] if len(definers) == 1 and case.classes[definers[0]].table else root
    column, column_type = name, choose_sql_type(rng, [*term.samples, *values.values()])
    cells = {key: to_cell(value) for key, value in values.items()}
    style = rng.random()
    if not values:
        if style < 0.6:
            return
        if style < 0.8:
            cells = {key: to_cell(rng.choice(term.samples)) for key in get_rows_by_key(case, table_class)}
            for attribute in attributes:
                attribute.ignores_column = True
    elif term.closed and style < 0.25:
        column, column_type = f"{name}_code", "INTEGER"
        cells = {key: 10 + term.samples.index(value) for key, value in values.items()}
        for attribute in attributes:
            attribute.observed = make_lookup(parse_chain(column), dict(enumerate(term.samples, 10)))
    elif term.kind == "boolean" and style < 0.45:
        column_type, cells = "INTEGER", {key: int(value) for key, value in values.items()}
    elif all(attribute.cases and isinstance(attribute.cases[0][1], Poisson) for attribute in attributes):
        cells = {key: count + rng.randint(0, 3) * (count == term.samples[-1]) for key, count in values.items()}
    case.get_table(table_class).columns[column] = column_type
    for key, row in get_rows_by_key(case, table_class).items():
        row[column] = cells.get(key)
