"""Translation of an O3PRM file to a model: its classes and interfaces, with one system's instances as their rows."""

from collections.abc import Sequence
from pathlib import Path

from prmdb.errors import ModelError, QuestionError, format_list, suggest_name
from prmdb.exchange.declarations import format_block, format_states_lines
from prmdb.exchange.imported_model import CptParent, ImportedModel
from prmdb.exchange.network import CellBudget
from prmdb.exchange.o3prm.aggregators import AggregatorOperand, format_aggregator, format_cast
from prmdb.exchange.o3prm.hierarchy import OutputClass, OutputHierarchy
from prmdb.exchange.o3prm.probabilities import O3CptFormatter
from prmdb.exchange.o3prm.schema import O3Attribute, O3Parameter, O3Schema, O3Slot, O3SlotChain, get_parent_trees
from prmdb.exchange.o3prm.syntax import O3Module, read_modules
from prmdb.exchange.o3prm.system import O3System
from prmdb.exchange.o3prm.tables import InstanceTables, get_source_slot_name
from prmdb.exchange.o3prm.types import O3Type
from prmdb.model.quoting import format_constant, quote_name
from prmdb.model.yaml_writer import format_scalar, format_sql_scalar
from prmdb_sql.option_names import format_option, quote_option


def translate_o3prm(
    path: Path, system_name: str | None, classpath: Sequence[Path], encoding: str | None = None
) -> ImportedModel:
    """Translate the O3PRM file at `path`, with the instances of `system_name`. Imports are resolved on `classpath`."""
    modules = read_modules(path, classpath, encoding)
    schema, model = O3Schema(modules), ImportedModel()
    if not schema.classes:
        raise ModelError(f"{path.name}:1", "the file has no classes", "import a file that declares or imports a class")
    system = _select_system(schema, modules, system_name, model.notes)
    _O3Translator(schema, system, model).translate_classes()
    return model


def _select_system(schema: O3Schema, modules: Sequence[O3Module], name: str | None, notes: list[str]) -> O3System:
    """Load the system called `name`, or the main module's only system if `name` is None.

    A file with no system and a single class without slots gets one instance of that class.
    """
    main_module, system = modules[0], O3System()
    systems = [(unit, module) for module in modules for unit in module.units if unit.data == "system"]
    names = [str(unit.children[0]) for unit, _ in systems]
    matches = [
        (unit, module)
        for (unit, module), system_name in zip(systems, names, strict=True)
        if (module is main_module if name is None else name in (system_name, f"{module.name}.{system_name}"))
    ]
    matches = [match for match in matches if match[1] is main_module] or matches
    if name is not None and not matches:
        raise QuestionError(format_option("system"), f"there is no system {name}", suggest_name(name, names))
    if matches[1:]:
        (unit, module), choices = matches[1], format_list(unit.children[0] for unit, _ in matches)
        fix = f"choose one with {quote_option('system')}" if name is None else "rename one"
        raise QuestionError(module.get_location(unit.children[0]), f"there are several systems: {choices}", fix)
    o3_class, *other_classes = schema.classes
    if matches:
        system.load_statements(matches[0][0], schema, matches[0][1])
    elif (
        other_classes
        or o3_class.is_interface
        or any(isinstance(member, O3Slot) for member in o3_class.members.values())
    ):
        notes.append("The file has no system, so the tables are empty.")
    else:
        system.add_instances(o3_class.name, o3_class, None, {}, o3_class.location)
    return system


def _get_attribute_type(output_class: OutputClass, name: str) -> O3Type:
    attribute = output_class.o3_class.members[name]
    assert isinstance(attribute, O3Attribute)
    return attribute.type


class _O3Translator:
    """Adds the classes, tables and attributes of a schema and a system to an imported model."""

    def __init__(self, schema: O3Schema, system: O3System, model: ImportedModel) -> None:
        self.schema, self.system, self.model = schema, system, model
        self.hierarchy = OutputHierarchy(schema.classes)
        self.tables = InstanceTables(model, self.hierarchy, system)
        self.budget = CellBudget()

    def translate_classes(self) -> None:
        output_classes, model = self.hierarchy.classes, self.model
        for output_class in output_classes:
            for attribute in output_class.o3_class.get_attributes():
                self._add_attribute(output_class, attribute)
        for output_class in output_classes:
            lines = [f"extends: {format_scalar(output_class.parent.name)}"] if output_class.parent else []
            lines += [
                f"table: {format_scalar(output_class.table_name)}",
                f"key: {format_scalar(output_class.names.allocate_name('id'))}",
            ]
            lines += format_block("references", self.tables.reference_lines[output_class])
            lines += format_block(
                "attributes", [line for entry in output_class.attribute_lines.items() for line in format_block(*entry)]
            )
            model.class_lines += format_block(output_class.name, lines)
            instance_ids = self.system.get_instance_ids(output_class.instance_classes)
            model.summary.append((output_class.name, len(instance_ids), len(output_class.o3_class.get_attributes())))
            if (
                len(instance_ids)
                and not output_class.o3_class.is_interface
                and (last_attribute := output_class.o3_class.get_attributes()[-1:])
            ):
                model.example_query = (
                    f"{quote_name(output_class.name)}.{quote_name(output_class.names[last_attribute[0].token])}"
                )
            name_pairs = [(output_class.o3_class.name, output_class.name)] * (output_class.sources is None)
            name_pairs += [
                (name, output_class.names[name])
                for name in output_class.o3_class.members
                if output_class.find_declaring_class(name) is output_class
            ]
            model.notes += [
                f"{old_name} is called {new_name}, because its original name is already in use."
                for old_name, new_name in name_pairs
                if old_name != new_name
            ]
        for name, lines in self.tables.link_class_lines.items():
            model.class_lines += format_block(name, lines)

    def _add_attribute(self, output_class: OutputClass, attribute: O3Attribute) -> None:
        name = str(attribute.token)
        if output_class.sources is not None or (
            output_class.o3_class.is_interface and self._has_exact_type(output_class, name, attribute.type)
        ):
            self._ensure_typed_attribute(output_class, name, attribute.type)
        if output_class.sources is not None or output_class.o3_class.is_interface:
            return
        chains = [self.schema.resolve_chain(attribute.owner, tree) for tree in get_parent_trees(attribute)]
        for chain in chains:
            self.system.check_chain_assigned(output_class.o3_class, chain)
        if output_class.parent and output_class.parent.o3_class.members.get(name) is attribute:
            return
        if len({chain.names for chain in chains}) < len(chains):
            raise ModelError(chains[-1].location, f"{name} names a parent twice", "list each parent once")
        output_class.attribute_lines[output_class.names[name]] = lines = format_states_lines(
            attribute.type.states, include_boolean=True
        )
        terms = [
            AggregatorOperand(self._format_chain(output_class, chain), chain.type, chain.is_multiple)
            for chain in chains
        ]
        if attribute.definition.data == "aggregate":
            lines.append(f"value: {format_sql_scalar(format_aggregator(attribute, terms))}")
            return
        if multi_valued_chain := next((chain for chain in chains if chain.is_multiple), None):
            problem = f"{'.'.join(multi_valued_chain.names)} has many values"
            raise ModelError(multi_valued_chain.location, problem, "depend on an aggregate of it, such as exists")
        parents = [
            CptParent("_".join(chain.names), term.sql, term.type.states)
            for chain, term in zip(chains, terms, strict=True)
        ]
        members = attribute.owner.members.items()
        parameter_sql = {
            member_name: quote_name(output_class.names[member_name])
            for member_name, member in members
            if isinstance(member, O3Parameter)
        }
        cpt_formatter = O3CptFormatter(attribute, parents, [chain.type for chain in chains], parameter_sql)
        lines += cpt_formatter.format_lines(self.model, f"{output_class.name}_{name}", self.budget)

    def _format_chain(self, output_class: OutputClass, chain: O3SlotChain) -> str:
        steps = []
        for name in chain.names[:-1]:
            slot = output_class.o3_class.members[name]
            assert isinstance(slot, O3Slot)
            steps.append((output_class.find_declaring_class(name), slot))
            output_class = self.hierarchy.targets[slot.target]
        return ".".join(
            [
                *self.tables.build_chain_names(steps),
                self._ensure_typed_attribute(output_class, chain.names[-1], chain.type),
            ]
        )

    def _has_exact_type(self, output_class: OutputClass, name: str, target_type: O3Type) -> bool:
        """Return whether the attribute `name` has exactly `target_type` in `output_class` and in all of its
        subclasses.
        """
        return _get_attribute_type(output_class, name) is target_type and all(
            self._has_exact_type(subclass, name, target_type) for subclass in output_class.children
        )

    def _ensure_typed_attribute(self, output_class: OutputClass, name: str, target_type: O3Type) -> str:
        """Return the SQL name of an attribute that gives `name` as `target_type` on every row of `output_class`.

        A view attribute is added if the class needs one.
        """
        has_exact_type = self._has_exact_type(output_class, name, target_type)
        view_name = (
            output_class.names[name]
            if has_exact_type
            else output_class.names.allocate_name(f"{name}_as_{target_type.name}", target_type)
        )
        if not (has_exact_type and output_class.sources is None and not output_class.o3_class.is_interface):
            self._add_view(output_class, name, target_type, view_name)
        return quote_name(view_name)

    def _add_view(self, output_class: OutputClass, name: str, target_type: O3Type, view_name: str) -> None:
        """Declare `view_name`, which casts the attribute `name` to `target_type` or reads it from the source
        classes.
        """
        if view_name in output_class.attribute_lines:
            return
        output_class.attribute_lines[view_name] = lines = format_states_lines(target_type.states, include_boolean=True)
        if output_class.sources is not None:
            source_values = [
                f"{get_source_slot_name(output_class, source)}."
                f"{self._ensure_typed_attribute(source, name, target_type)}"
                for source in output_class.sources
            ]
            value = f"coalesce({', '.join(source_values)})" if source_values else format_constant(target_type.states[0])
            lines.append(f"value: {format_sql_scalar(value)}")
        elif not output_class.o3_class.is_interface:
            source_type = _get_attribute_type(output_class, name)
            cast_sql = format_cast(quote_name(output_class.names[name]), source_type, target_type)
            lines.append(f"value: {format_sql_scalar(cast_sql)}")
        elif view_name != output_class.names[name]:
            for child in output_class.children:
                self._add_view(child, name, target_type, view_name)
