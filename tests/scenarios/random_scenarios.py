"""Random scenarios. Each edits its own copy of a case and records the equivalent `whatif` lines."""

from fractions import Fraction
from graphlib import CycleError
from itertools import combinations

from oracle.enumeration import EnumerationOracle, OracleNetwork
from oracle.expressions import AttributeRead
from oracle.instances import InstanceIndex, Variable, get_rows_by_key
from oracle.random_schema import PLAIN_COLUMNS, generate_cell, list_possible_keys
from oracle.values import format_label, to_cell

OBSERVATION_MOVES = ("observe", "observe", "observe_cohort", "ask")
EVIDENCE_MOVES = (*OBSERVATION_MOVES, "do", "do_cohort", "forget", "contradict")
ROW_MOVES = (
    "set_column",
    "set_cohort",
    "set_reference",
    "set_stored",
    "set_parameter",
    "add",
    "add",
    "remove",
    "demote",
)


def _format_value(value):
    return None if value is None else format_label(value)


class SiblingConflictError(Exception):
    pass


def _check_siblings(case, members):
    for first_name, second_name in combinations(case.classes, 2):
        first, second = (
            {*case.classes[name].attributes, *case.classes[name].references} for name in (first_name, second_name)
        )
        are_siblings = case.root(first_name) == case.root(second_name) and first_name not in case.get_ancestors(
            second_name
        )
        if are_siblings and first & second and members[first_name].keys() & members[second_name].keys():
            raise SiblingConflictError


class RandomScenario:
    """A random scenario. `error` is the oracle's exception if the edits cause a dangling reference, cycle or
    conflict.
    """

    def __init__(self, generator, edits, targets, moves):
        self.rng, self.features, self.catalogue = generator.rng, generator.features, generator.catalogue
        self.case, self.edits, self.targets = generator.case.copy(), edits, targets
        self.lines, self.asked, self.evidence, self.error = [], [], {}, None
        self._changed = set()
        try:
            # Rows change first, so that evidence can be about the new ones.
            for move in sorted(moves, key=lambda move: move not in ROW_MOVES):
                getattr(self, f"_{move}")()
            self.network = self._build_network()
        except (KeyError, CycleError, SiblingConflictError) as error:
            self.error = error
        self.rng.shuffle(self.lines)

    def _build_network(self):
        network = OracleNetwork(self.case, self.edits)
        _check_siblings(self.case, network.instances.members)
        # A reference that no expression follows may not dangle either.
        for instance in network.instances.list_instances():
            for name in instance.references:
                network.instances.follow_link(instance, name)
        for variable, actions in self.evidence.items():
            node = network.nodes[variable]
            action = next(candidate for candidate in ("do", "observe", "forget") if candidate in actions)
            state, *others = actions[action]
            node.observed = to_cell(state) if action == "observe" else None
            node.forced = state if action == "do" else node.forced
            if others:
                node.observed = "two states at once"
        return network

    def compute_expected(self):
        """The distribution of each variable, or None if the scenario is impossible."""
        enumeration = EnumerationOracle(self.case, network=self.network)
        return enumeration.query([*self.targets, *self.asked]) if enumeration.worlds else None

    def has_instances(self, instances):
        """Return whether all `instances` still exist after the edits, as the oracle requires."""
        members = InstanceIndex(self.case).members
        return all(key in members[name] for name, key in instances)

    def _append_line(self, action, name, key, attribute=None, value=None):
        self.lines.append((action, name, key and ", ".join(map(format_label, key)), attribute, _format_value(value)))

    def _claim_row(self, name, key):
        """Mark a row or parameter as changed. Return False if this scenario has already changed it."""
        row = (self.case.root(name), key) if name else key
        is_free = row not in self._changed
        self._changed.add(row)
        return is_free

    def _choose_rows(self, names, fraction=0):
        name = self.rng.choice(names)
        rows = list(get_rows_by_key(self.case, name).items())
        chosen = [keyed_row for keyed_row in rows if self.rng.random() < fraction] or self.rng.sample(
            rows, min(1, len(rows))
        )
        return name, [(key, row) for key, row in chosen if self._claim_row(name, key)]

    def _list_table_classes(self):
        return [name for name, spec in self.case.classes.items() if spec.table]

    def _set(self, name, key, row, cells):
        row.update(cells)
        for column, cell in cells.items():
            self._append_line("set", name, key, column, cell)

    def _generate_plain_cells(self, name):
        columns = [column for column in self.case.get_table(name).columns if column in PLAIN_COLUMNS]
        return [{column: generate_cell(self.rng, self.features, column)} for column in columns]

    def _generate_reference_cells(self, name):
        case, groups = self.case, []
        references = [
            candidate
            for member in case.list_hierarchy(case.root(name))
            for candidate in case.classes[member].references.values()
        ]
        for reference in (candidate for candidate in references if candidate.via[0] in case.get_table(name).columns):
            keys = list(get_rows_by_key(case, reference.to))
            is_null = not keys or (reference.optional and self.rng.random() < 0.3)
            key = [None] * len(reference.via) if is_null else self.rng.choice(keys)
            groups.append(dict(zip(reference.via, key, strict=True)))
        return self._filter_storable(name, groups)

    def _generate_stored_cells(self, name):
        columns, groups = self.case.get_table(name).columns, []
        for attribute, term in self.catalogue.attributes[self.case.root(name)].items():
            state = self.rng.choice([None, *term.samples])
            if attribute in columns and term.closed:
                is_number = state is not None and columns[attribute] == "INTEGER" and term.kind == "boolean"
                groups.append({attribute: int(state) if is_number else to_cell(state)})
            elif f"{attribute}_code" in columns:
                groups.append({f"{attribute}_code": None if state is None else 10 + term.samples.index(state)})
        return self._filter_storable(name, groups)

    def _filter_storable(self, name, groups):
        return [group for group in groups if all(self._is_storable(name, *item) for item in group.items())]

    def _is_storable(self, name, column, cell):
        """Outside DuckDB a column's type comes from its values."""
        stored = [row[column] for row in self.case.get_table(name).rows if row.get(column) is not None]
        if self.case.storage == "csv" and isinstance(cell, Fraction):
            return any(value % 1 for value in stored)
        return self.case.storage == "duckdb" or bool(stored)

    def _set_cells(self, generate_groups, fraction=0):
        name, rows = self._choose_rows(self._list_table_classes(), fraction)
        for key, row in rows:
            if groups := [
                group for group in generate_groups(name) if not set(group) & set(self.case.classes[name].key)
            ]:
                self._set(name, key, row, self.rng.choice(groups))

    def _set_column(self):
        self._set_cells(self._generate_plain_cells)

    def _set_cohort(self):
        self._set_cells(self._generate_plain_cells, fraction=0.7)

    def _set_reference(self):
        self._set_cells(self._generate_reference_cells)

    def _set_stored(self):
        self._set_cells(self._generate_stored_cells)

    def _set_parameter(self):
        parameters = self.case.parameters
        if parameters and self._claim_row(None, name := self.rng.choice(list(parameters))):
            # The new value is valid for a probability, a weight or a cut point.
            parameters[name] = parameters[name] * Fraction(4, 5) or Fraction(1, 5)
            self._append_line("set", None, None, name, parameters[name])

    def _generate_row(self, name):
        groups = [
            *self._generate_plain_cells(name),
            *self._generate_reference_cells(name),
            *self._generate_stored_cells(name),
        ]
        return {column: cell for group in groups for column, cell in group.items()}

    def _add(self):
        case, name = self.case, self.rng.choice(self.case.list_root_classes())
        key_columns, table = case.classes[name].key, case.get_table(name)
        row = self._generate_row(name)
        if not key_columns:
            key = (len(table.rows) + 1,)
        elif key_columns[0] in row:
            key = tuple(row[column] for column in key_columns)
        else:
            key = self.rng.choice(list_possible_keys({column: table.columns[column] for column in key_columns}))
        if None in key or key in get_rows_by_key(case, name) or not self._claim_row(name, key):
            return
        tables = {name: row}
        subclasses = [
            class_name for class_name in self._list_table_classes() if case.classes[class_name].extends == name
        ]
        if subclasses and self.rng.random() < 0.5:
            name = self.rng.choice(subclasses)
            tables[name] = self._generate_row(name)
        for owner, cells in tables.items():
            case.get_table(owner).rows.append(cells | dict(zip(key_columns, key, strict=False)))
        # A subclass's column hides its parent's of the same name.
        for column, cell in {column: cell for cells in tables.values() for column, cell in cells.items()}.items():
            if cell is not None or self.rng.random() < 0.5:
                self._append_line("add", name, key, column, cell)
        self._append_line("add", name, key)

    def _remove(self):
        case, name = self.case, self.rng.choice(self.case.list_root_classes()[-2:])
        # Without a key, only the last row can go and leave the others their numbers.
        keys = list(get_rows_by_key(case, name))[None if case.classes[name].key else -1 :]
        if keys and self._claim_row(name, key := self.rng.choice(keys)):
            self._remove_with_dependants(name, key)

    def _remove_with_dependants(self, name, key):
        case = self.case
        for member in (candidate for candidate in case.list_hierarchy(name) if case.classes[candidate].table):
            row = get_rows_by_key(case, member).get(key)
            case.get_table(member).rows = [
                candidate for candidate in case.get_table(member).rows if candidate is not row
            ]
        self._append_line("remove", name, key)
        self._changed.add((name, (key[0] + 1,)) if not case.classes[name].key else None)
        for source in (candidate for candidate in case.list_root_classes() if case.classes[candidate].key):
            for reference in (
                candidate for candidate in case.classes[source].references.values() if candidate.to == name
            ):
                for other, row in get_rows_by_key(case, source).items():
                    is_dependant = tuple(map(row.get, reference.via)) == key
                    if is_dependant and self.rng.random() < 0.9 and self._claim_row(source, other):
                        self._remove_with_dependants(source, other)

    def _demote(self):
        """`size` decides most subclasses."""
        name, rows = self._choose_rows(self.case.list_root_classes())
        for key, row in rows:
            self._set(name, key, row, {"size": 3 - row["size"]})

    def _add_evidence_lines(self, action, fraction=0, repeat_count=1):
        instances = InstanceIndex(self.case)
        name = self.rng.choice(list(self.case.classes))
        attributes = self.catalogue.attributes[self.case.root(name)]
        members = instances.members[name]
        if not attributes or not members:
            return
        attribute = self.rng.choice(list(attributes))
        keys = [key for key in members if self.rng.random() < fraction] or [self.rng.choice(list(members))]
        case = self.case
        definers = [
            definer for definer in case.list_hierarchy(case.root(name)) if attribute in case.classes[definer].attributes
        ]
        for key in keys:
            if action == "ask":
                self._append_line(action, name, key, attribute)
                self.asked.append(AttributeRead.of(name, key, attribute))
            elif attribute in members[key].attributes and (action != "do" or attributes[attribute].closed):
                states = [None] if action == "forget" else members[key].attributes[attribute].states
                # If sibling subclasses define the same attribute, the line must name the defining class.
                defining_class = next(definer for definer in definers if key in instances.members[definer])
                is_unambiguous = all(
                    case.classes[defining_class].extends is None or defining_class in case.get_ancestors(definer)
                    for definer in definers
                )
                for state in self.rng.choices(states or attributes[attribute].samples, k=repeat_count):
                    self._append_line(action, name if is_unambiguous else defining_class, key, attribute, state)
                    variable = Variable(self.case.root(name), key, attribute)
                    self.evidence.setdefault(variable, {}).setdefault(action, {})[state] = None

    def _observe(self):
        self._add_evidence_lines("observe")

    def _observe_cohort(self):
        self._add_evidence_lines("observe", fraction=0.6)

    def _do(self):
        self._add_evidence_lines("do")

    def _do_cohort(self):
        self._add_evidence_lines("do", fraction=0.6)

    def _forget(self):
        self._add_evidence_lines("forget", fraction=0.4)

    def _contradict(self):
        self._add_evidence_lines(self.rng.choice(["observe", "do"]), repeat_count=2)

    def _ask(self):
        self._add_evidence_lines("ask")
