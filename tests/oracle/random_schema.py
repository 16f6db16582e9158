"""Generation of random classes, keys, references and rows. `random_attributes` adds the attributes."""

from fractions import Fraction
from itertools import product
from typing import NamedTuple

from oracle.case import Case, Class, Reference, Table
from oracle.expressions import apply_operator, parse_chain
from oracle.instances import InstanceIndex, get_rows_by_key
from oracle.values import make_decimals


class PlainColumnSpec(NamedTuple):
    sql_type: str
    values: tuple
    nullable: bool = False


# `share` is for probabilities alone: it is a DOUBLE, so sums and comparisons with it would not be exact.
PLAIN_COLUMNS = {
    "size": PlainColumnSpec("INTEGER", (0, 1, 2, 3)),
    "age": PlainColumnSpec("INTEGER", (1, 2, 5), nullable=True),
    "flag": PlainColumnSpec("BOOLEAN", (False, True), nullable=True),
    "shade": PlainColumnSpec("VARCHAR", ("blue", "green", "red"), nullable=True),
    "share": PlainColumnSpec("DOUBLE", make_decimals("0.1", "0.25", "0.6", "0.85")),
    "bonus": PlainColumnSpec("INTEGER", (0, 1, 2)),
}
_KEY_COLUMNS = {
    "integer": [{"id": "INTEGER"}, {"id": "BIGINT"}, {"serial": "INTEGER"}],
    "text": [{"id": "VARCHAR"}, {"code": "VARCHAR"}],
    "composite": [{"season": "INTEGER", "code": "VARCHAR"}],
    "positional": [{}],
}
_NUMBERS = (0, 1, 2, 3, 7, 10, 12, 25, 40, 101)
_WORDS = ("jane", "bob", "cs101", "Ash", "Man City", "yew", "Zed", "k9")
_CLASSES = ("Region", "Team", "Player", "Match")
_REFERENCES = ("owner", "host", "guest", "left", "group", "mentor", "site", "maker")


def generate_schema(rng, features):
    case = Case(storage=rng.choice(features.storages))
    has_foreign_keys = features.foreign_keys and case.storage == "duckdb" and rng.random() < 0.8
    names = _CLASSES[: rng.choice([1, 2, 2, 3] if features.self_references else [2, 2, 3, 3, 4])]
    recursive = features.self_references and rng.random() < 0.85 and rng.choice(names)
    unused = rng.sample(_REFERENCES, len(_REFERENCES))
    for name in names:
        targets = _choose_reference_targets(rng, features, list(case.classes))
        is_referenced = name != names[-1] or name == recursive
        row_count = rng.randint(3, 5) if name == recursive else rng.randint(2, 4) if targets else rng.randint(1, 3)
        _add_class(rng, features, case, name, row_count, is_referenced)
        for target in targets:
            optional = features.optional_references and rng.random() < 0.2
            _add_reference(rng, case, name, unused.pop(), target, optional)
        if name == recursive:
            for parent in ("mother", "father")[: rng.randint(1, 2)]:
                _add_reference(rng, case, name, parent, name, optional=True)
        elif len(targets) == 2 and "composite" in features.keys and rng.random() < 0.5:
            _make_link_table(case, name)
        if has_foreign_keys:
            _use_foreign_keys(rng, case, name)
        elif name == recursive:
            rng.shuffle(case.get_table(name).rows)
    if features.subclasses:
        for root in rng.sample(names, rng.randint(1, min(2, len(names)))):
            _add_subclasses(rng, features, case, root)
    return case


def _choose_reference_targets(rng, features, earlier):
    if not earlier:
        return []
    # The latest class is favoured, since it makes the longest chains.
    first = rng.choice([*earlier, earlier[-1], earlier[-1]])
    return [first] if features.tree_shaped or rng.random() < 0.45 else [first, rng.choice(earlier)]


def _add_class(rng, features, case, name, row_count, is_referenced):
    key_types = [key_type for key_type in features.keys if key_type != "positional" or not is_referenced]
    key = rng.choice(_KEY_COLUMNS[rng.choice(key_types)])
    table = Table(dict(key), [{} for _ in range(row_count)])
    if key:
        for row, cells in zip(table.rows, rng.sample(list_possible_keys(key), row_count), strict=True):
            row.update(zip(key, cells, strict=True))
    extra = rng.sample(["age", "flag", "shade", "share"], 2) if features.plain_columns else []
    for column in ["size", *extra]:
        _add_plain_column(rng, features, table, column)
    # A table named after its class would make the default inverse shadow the class's name.
    case.classes[name] = Class(f"{name.lower()}_list", tuple(key))
    case.tables[case.classes[name].table] = table


def list_possible_keys(columns):
    """Return the candidate keys for `columns`. Each part of a composite key has few values, so neither is
    unique alone.
    """
    max_values = 3 if len(columns) > 1 else None
    return list(
        product(*((_WORDS if sql_type == "VARCHAR" else _NUMBERS)[:max_values] for sql_type in columns.values()))
    )


def generate_cell(rng, features, column, may_be_null=True):
    column_spec = PLAIN_COLUMNS[column]
    if column == "share" and features.hard_zeros and rng.random() < 0.2:
        return Fraction(rng.randint(0, 1))
    return None if column_spec.nullable and may_be_null and rng.random() < 0.3 else rng.choice(column_spec.values)


def _add_plain_column(rng, features, table, column):
    table.columns[column] = PLAIN_COLUMNS[column].sql_type
    for position, row in enumerate(table.rows):
        # The type of an all-NULL column cannot be inferred from a file.
        row[column] = generate_cell(rng, features, column, may_be_null=position > 0)


def _add_reference(rng, case, source, name, target, optional):
    table = case.get_table(source)
    via = _add_key_columns(case, table, name, target)
    keys = list(get_rows_by_key(case, target))
    for position, row in enumerate(table.rows):
        # A row refers only to rows made before it, so self references are acyclic.
        choices = keys[:position] if target == source else keys
        if choices and not (optional and rng.random() < 0.25):
            row.update(zip(via, rng.choice(choices), strict=True))
        elif len(via) > 1:
            row[via[0]] = rng.choice([None, keys[0][0]])
    inverse = f"{case.classes[source].table}_by_{name}"
    case.classes[source].references[name] = Reference(target, via, inverse, optional)


def _add_key_columns(case, table, name, target):
    key = case.classes[target].key
    via = (f"{name}_id",) if len(key) == 1 else tuple(f"{name}_{column}" for column in key)
    table.columns |= {
        source_column: case.get_table(target).columns[target_column]
        for source_column, target_column in zip(via, key, strict=True)
    }
    return via


def _make_link_table(case, name):
    """Replace the key of the class `name` with its pair of foreign keys, if possible."""
    definition, table = case.classes[name], case.get_table(name)
    key = tuple(column for reference in definition.references.values() for column in reference.via)
    if len(key) > 2 or any(reference.optional for reference in definition.references.values()):
        return
    for column in definition.key:
        del table.columns[column]
        for row in table.rows:
            del row[column]
    definition.key = key
    by_key = {}
    for row in table.rows:
        by_key.setdefault(tuple(row[column] for column in key), row)
    table.rows = list(by_key.values())


def _use_foreign_keys(rng, case, name):
    """Store the class's references as foreign keys, and leave most of them undeclared under their default names."""
    definition = case.classes[name]
    targets = [reference.to for reference in definition.references.values()]
    for forward, reference in list(definition.references.items()):
        reference.foreign_key = True
        is_unique_target = targets.count(reference.to) == 1
        if reference.optional or rng.random() < 0.25 or (len(reference.via) > 1 and not is_unique_target):
            continue
        reference.declared = False
        reference.inverse = definition.table if is_unique_target else f"{definition.table}_as_{forward}"
        if len(reference.via) > 1:
            definition.references[case.classes[reference.to].table] = definition.references.pop(forward)


def _add_subclasses(rng, features, case, root):
    cut = rng.randint(1, 3)
    conditions = [
        apply_operator(">=", parse_chain("size"), cut),
        apply_operator("<", parse_chain("size"), cut),
        apply_operator("in", parse_chain("size"), 0, 2),
    ]
    if "flag" in case.get_table(root).columns:
        conditions[2] = parse_chain("flag")
    key = case.classes[root].key
    for prefix, condition in list(zip(("Big", "Small", "Odd"), conditions, strict=True))[: rng.randint(1, 3)]:
        parent = rng.choice(case.list_hierarchy(root)) if prefix == "Odd" else root
        name = prefix + root
        case.classes[name] = subclass = Class(key=key, extends=parent, where=condition)
        members = list(InstanceIndex(case).members[name])
        if key and members and rng.random() < 0.45:
            subclass.table, subclass.where = f"{name.lower()}_list", None
            rows = [dict(zip(key, member, strict=True)) for member in rng.sample(members, len(members))]
            case.tables[subclass.table] = Table({column: case.get_table(root).columns[column] for column in key}, rows)
            _add_plain_column(rng, features, case.get_table(name), "bonus")
    if case.classes[root].references and rng.random() < 0.5:
        _override_reference(rng, case, root, rng.choice(case.list_hierarchy(root)[1:]))


def _override_reference(rng, case, root, subclass):
    name, original = rng.choice(list(case.classes[root].references.items()))
    if original.to == root:
        return
    table = case.get_table(subclass if case.classes[subclass].table else root)
    via = _add_key_columns(case, table, f"other_{name}", original.to)
    for row in table.rows:
        row.update(zip(via, rng.choice(list(get_rows_by_key(case, original.to))), strict=True))
    case.classes[subclass].references[name] = Reference(original.to, via, optional=original.optional)
    # The language does not say which of the two the inverse follows, so no expression uses it. It still needs a name,
    # because the default one can shadow the class's name.
    original.unused_inverse, original.inverse = original.inverse or original.unused_inverse, None
