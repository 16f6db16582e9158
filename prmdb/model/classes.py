"""Parses the `classes` section of a model file."""

from collections.abc import Mapping

from prmdb.errors import ErrorCollector, ModelError
from prmdb.model.attributes import (
    changes_domain,
    is_real_attribute,
    parse_attribute,
    parse_attribute_fields,
    resolve_attribute_states,
)
from prmdb.model.fast_attributes import PlainAttributeParser
from prmdb.model.fitted_tables import TableFileReader
from prmdb.model.queries import parse_query
from prmdb.model.references import parse_reference, resolve_class_name
from prmdb.model.spec import AttributeSpec, CellValue, ClassSpec, ReferenceSpec, iter_expressions
from prmdb.model.yaml_nodes import YamlEntry, YamlFields

_ROW_SOURCE_KEYS = ("table", "sql", "rows")
_CLASS_KEYS = (*_ROW_SOURCE_KEYS, "key", "extends", "where", "frequency", "references", "attributes")
_ROWS_FIX = "write them as in [{id: 1, size: 3}, {id: 2}]"


def parse_classes(entry: YamlEntry, errors: ErrorCollector, reader: TableFileReader) -> dict[str, ClassSpec]:
    """Return the classes by lower-case name, in file order. They are complete only if nothing was added to `errors`."""
    parser = _ClassParser(
        {
            name: class_entry._replace(owner=class_entry.name)
            for name, class_entry in entry.get_named_members("class", errors).items()
        },
        errors,
        reader,
    )
    for name in parser.sort_topologically():
        parser.parse_class(name)
    return {name: parser.classes[name] for name in parser.entries if name in parser.classes}


class _ClassParser:
    """Parses class declarations, passing inherited attribute states from each class to its subclasses."""

    def __init__(self, entries: Mapping[str, YamlEntry], errors: ErrorCollector, reader: TableFileReader) -> None:
        self.reader = reader
        self.entries = entries
        self.errors = errors
        self.fields: dict[str, YamlFields] = {}
        self.superclass_names: dict[str, str] = {}
        self.classes: dict[str, ClassSpec] = {}
        # Includes inherited attributes. None marks an attribute whose states could not be parsed.
        self.attributes: dict[str, dict[str, AttributeSpec | None]] = {}
        for name, entry in entries.items():
            with errors.collect_errors():
                self.fields[name] = fields = entry.get_fields(_CLASS_KEYS, "{table: student}", errors)
                if "extends" in fields:
                    self.superclass_names[name] = resolve_class_name(fields["extends"], entries).name.lower()

    def sort_topologically(self) -> list[str]:
        """Return the class names with each superclass before its subclasses, and record any inheritance cycle."""
        ordered: dict[str, None] = {}
        for start in self.fields:
            path: list[str] = []
            name: str | None = start
            while name in self.fields and name not in ordered and name not in path:
                path.append(name)
                name = self.superclass_names.get(name)
            if name in path:
                cycle = " extends ".join(
                    self.entries[class_name].name for class_name in [*path[path.index(name) :], name]
                )
                self.errors.add_error(
                    self.fields[name]["extends"].make_error(f"a cycle: {cycle}", "remove one `extends`")
                )
            ordered.update(dict.fromkeys(reversed(path)))
        return list(ordered)

    def parse_class(self, name: str) -> None:
        entry, fields, collect_errors = self.entries[name], self.fields[name], self.errors.collect_errors
        table = sql = rows = key = where = frequency = None
        with collect_errors():
            if not fields.has_unknown_key:
                _check_row_source(fields)
        with collect_errors():
            table = fields["table"].parse_text("a table's name") if "table" in fields else None
        with collect_errors():
            if query := fields.get("sql"):
                sql = parse_query(query.parse_text("a query", "write one SELECT"), query.get_line_location)
        with collect_errors():
            rows = _parse_rows(fields["rows"]) if "rows" in fields else None
        with collect_errors():
            key = fields["key"].parse_column_names() if "key" in fields else None
        with collect_errors():
            where = fields["where"].parse_expression() if "where" in fields else None
        with collect_errors():
            frequency = fields["frequency"].parse_expression() if "frequency" in fields else None
        extends = self.entries[self.superclass_names[name]].name if name in self.superclass_names else None
        references, attributes = self._parse_references(name), self._parse_attributes(name)
        self.classes[name] = ClassSpec(
            entry.name, entry.key_location, table, sql, rows, key, extends, where, references, attributes, frequency
        )
        self._check_replacements(name)

    def _list_superclasses(self, name: str) -> list[ClassSpec]:
        """Return the parsed superclasses of the class `name`, nearest first."""
        superclasses: dict[str, ClassSpec] = {}
        while (name := self.superclass_names.get(name, "")) in self.classes and name not in superclasses:
            superclasses[name] = self.classes[name]
        return list(superclasses.values())

    def _is_private(self, name: str, key: str) -> bool:
        """Return whether the attribute `key` is private in each superclass of the class `name` that declares it."""
        return all(
            superclass.attributes[key].is_private
            for superclass in self._list_superclasses(name)
            if key in superclass.attributes
        )

    def _check_replacements(self, name: str) -> None:
        """Record an error for each inherited member that reads an attribute whose states the class `name` changes."""
        class_spec = self.classes[name]
        for key, attribute in class_spec.attributes.items():
            if not attribute.is_replacement:
                continue
            overridden_names = {*class_spec.attributes, *class_spec.references}
            for superclass in self._list_superclasses(name):
                members: dict[str, AttributeSpec | ReferenceSpec] = {
                    key: member._replace(observed=None) for key, member in superclass.attributes.items()
                }
                for member_key, member in {**members, **superclass.references}.items():
                    chains = (chain for expression in iter_expressions(member) for chain in expression.chains.values())
                    if member_key not in overridden_names and any(chain[0].name.lower() == key for chain in chains):
                        problem = (
                            f"the inherited {superclass.name}.{member.name} reads {attribute.name} with its old states"
                        )
                        fix = f"override {member.name} in {class_spec.name} too"
                        self.errors.add_error(ModelError(attribute.location, problem, fix))
                    overridden_names.add(member_key)

    def _get_member_entries(self, name: str, member_type: str) -> dict[str, YamlEntry]:
        members: dict[str, YamlEntry] = {}
        with self.errors.collect_errors():
            if entry := self.fields[name].get(f"{member_type}s"):
                members = entry.get_named_members(member_type, self.errors)
        return {key: member._replace(owner=f"{member.owner}.{member.name}") for key, member in members.items()}

    def _parse_references(self, name: str) -> dict[str, ReferenceSpec]:
        references = {}
        for key, entry in self._get_member_entries(name, "reference").items():
            with self.errors.collect_errors():
                if reference := parse_reference(entry, self.entries, self.errors):
                    references[key] = reference
        return references

    def _parse_attributes(self, name: str) -> dict[str, AttributeSpec]:
        inherited = self.attributes.get(self.superclass_names.get(name, ""), {})
        is_subclass = "extends" in self.fields[name]
        is_superclass_unresolved = (
            self.superclass_names.get(name) not in self.attributes if is_subclass else self.fields[name].has_unknown_key
        )
        declared: dict[str, AttributeSpec | None] = {}
        plain_parser = None if is_subclass or is_superclass_unresolved else PlainAttributeParser()
        for key, entry in self._get_member_entries(name, "attribute").items():
            declared[key] = plain_parser.try_parse_attribute(entry) if plain_parser else None
            if declared[key]:
                continue
            with self.errors.collect_errors():
                fields = parse_attribute_fields(entry, self.errors)
                overridden = inherited.get(key)
                is_replacement = bool(overridden and self._is_private(name, key) and changes_domain(fields, overridden))
                are_states_unknown = (
                    fields.has_unknown_key or is_superclass_unresolved or (key in inherited and not overridden)
                )
                # Validating a distribution against unknown states would report spurious errors.
                if are_states_unknown and "states" not in fields:
                    parse_attribute(entry, fields, None, self.errors, self.reader)
                    continue
                overridden = None if is_replacement else overridden
                is_real = is_real_attribute(fields, overridden)
                states = (
                    None if is_real else resolve_attribute_states(fields, overridden.states if overridden else None)
                )
                attribute = parse_attribute(entry, fields, states, self.errors, self.reader, is_real=is_real)
                declared[key] = attribute._replace(is_replacement=is_replacement)
        self.attributes[name] = inherited | declared
        return {key: attribute for key, attribute in declared.items() if attribute}


def _check_row_source(fields: Mapping[str, YamlEntry]) -> None:
    """Check that a class has at most one of `table`, `sql`, `rows` and `where`, and that `where` and `key` apply."""
    if "where" in fields and "extends" not in fields:
        raise fields["where"].make_key_error(
            "`where` needs `extends`", "name the parent class, or filter the rows with `sql: SELECT … WHERE …`"
        )
    source_keys = [key for key in (*_ROW_SOURCE_KEYS, "where") if key in fields]
    if len(source_keys) > 1:
        raise fields[source_keys[1]].make_key_error(
            f"a class cannot have both `{source_keys[0]}` and `{source_keys[1]}`", "remove one of the two keys"
        )
    if "key" in fields and fields.keys().isdisjoint(_ROW_SOURCE_KEYS):
        if "extends" in fields:
            raise fields["key"].make_key_error(
                "a subclass with no rows of its own has its parent's key", "remove `key`"
            )
        raise fields["key"].make_key_error("a class with no rows has no key", "give it a `table`, or remove `key`")


def _parse_rows(entry: YamlEntry) -> tuple[Mapping[str, CellValue], ...]:
    """Parse inline `rows` into mappings by lower-case column name.

    A column that contains any string is entirely strings, so that 007 and 10 have the same type.
    """
    errors = ErrorCollector()
    rows = []
    for item in entry.get_items("a list of rows", _ROWS_FIX):
        rows.append(item.get_named_members("column", errors))
        errors.raise_if_any()
    text_columns = {column for row in rows for column, value in row.items() if isinstance(value.parse_scalar(), str)}
    return tuple(
        {
            column: value.get_raw_text() if column in text_columns and not value.is_null else value.parse_scalar()
            for column, value in row.items()
        }
        for row in rows
    )
