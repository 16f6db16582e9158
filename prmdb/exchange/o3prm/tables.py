"""Conversion of an O3PRM system's instances to tables, and of its slots to references."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from prmdb.exchange.declarations import format_block
from prmdb.exchange.imported_model import ImportedModel
from prmdb.exchange.o3prm.hierarchy import OutputClass, OutputHierarchy
from prmdb.exchange.o3prm.schema import O3Parameter, O3Slot
from prmdb.exchange.o3prm.system import O3System
from prmdb.model.quoting import quote_name
from prmdb.model.yaml_writer import format_flow_mapping, format_scalar, format_sql_scalar
from prmdb_sql import build

O3SlotStep = tuple[OutputClass, O3Slot]
_OWNER_COLUMN, _ITEM_COLUMN = "owner_id", "item_id"


class InstanceTables:
    """Builds the table of each class, and a link table for each multi-valued slot.

    A class's table has its key, and the parameters and single-valued slots that its parent class lacks.
    """

    def __init__(self, model: ImportedModel, hierarchy: OutputHierarchy, system: O3System) -> None:
        self.model, self.hierarchy, self.system = model, hierarchy, system
        self.keys = np.array(system.keys, object)
        self.reference_lines: dict[OutputClass, list[str]] = defaultdict(list)
        self.link_class_lines: dict[str, list[str]] = {}
        # For each reference: its table, and the columns of its owner and its target.
        self._slot_storage: dict[tuple[OutputClass, str], tuple[str, str, str]] = {}
        for output_class in hierarchy.classes:
            self._add_class_table(output_class)

    def _add_class_table(self, output_class: OutputClass) -> None:
        instance_ids, key = (
            self.system.get_instance_ids(output_class.instance_classes),
            output_class.names.allocate_name("id"),
        )
        columns = {key: self.keys[instance_ids]}
        output_class.table_name = self.model.add_table(output_class.name, columns)
        for name, member in output_class.o3_class.members.items():
            if output_class.find_declaring_class(name) is not output_class:
                continue
            if isinstance(member, O3Parameter):
                columns[output_class.names[name]] = self.system.get_parameter_values(
                    output_class.instance_classes, name
                )
            if not isinstance(member, O3Slot):
                continue
            target, (owner_indices, target_ids) = (
                self.hierarchy.targets[member.target],
                self.system.get_slot_pairs(name, instance_ids),
            )
            if member.is_multiple:
                link_class_name = self.hierarchy.names.allocate_name(
                    f"{output_class.name}_{name}", (output_class, name)
                )
                table_name = self.model.add_table(
                    link_class_name, {_OWNER_COLUMN: columns[key][owner_indices], _ITEM_COLUMN: self.keys[target_ids]}
                )
                self._slot_storage[output_class, name] = table_name, _OWNER_COLUMN, _ITEM_COLUMN
                self._add_link_class(
                    link_class_name,
                    f"table: {format_scalar(table_name)}",
                    output_class,
                    output_class.names[name],
                    target,
                )
            else:
                column = output_class.names.allocate_name(f"{name}_id")
                columns[column] = np.full(len(instance_ids), None)
                columns[column][owner_indices] = self.keys[target_ids]
                self._slot_storage[output_class, name] = output_class.table_name, key, column
                self.reference_lines[output_class].append(
                    _format_reference(output_class.name, output_class.names[name], target, column)
                )
        for source in output_class.sources or ():
            name = get_source_slot_name(output_class, source)
            column = output_class.names.allocate_name(f"{name}_id")
            columns[column] = columns[key].copy()
            columns[column][~np.isin(instance_ids, self.system.get_instance_ids(source.instance_classes))] = None
            self.reference_lines[output_class].append(
                _format_reference(output_class.name, name, source, column, ("fill", "none"))
            )

    def _add_link_class(
        self, name: str, source_line: str, owner: OutputClass, inverse: str, target: OutputClass
    ) -> None:
        owner_reference = format_flow_mapping(
            [("to", format_scalar(owner.name)), ("via", _OWNER_COLUMN), ("inverse", format_scalar(inverse))]
        )
        references = format_block(
            "references", [f"owner: {owner_reference}", _format_reference(name, "item", target, _ITEM_COLUMN)]
        )
        self.link_class_lines[name] = [source_line, f"key: [{_OWNER_COLUMN}, {_ITEM_COLUMN}]", *references]

    def build_chain_names(self, steps: Sequence[O3SlotStep]) -> list[str]:
        """Return the reference names of a slot chain that follows `steps` and reaches each final instance
        exactly once.
        """
        names = [quote_name(output_class.names[slot.token]) for output_class, slot in steps]
        first_multiple_index = next((index for index, (_, slot) in enumerate(steps) if slot.is_multiple), None)
        if first_multiple_index is None:
            return names
        return [
            *names[:first_multiple_index],
            quote_name(self._add_distinct_link_class(steps[first_multiple_index:]))
            if steps[first_multiple_index + 1 :]
            else names[first_multiple_index],
            "item",
        ]

    def _add_distinct_link_class(self, steps: Sequence[O3SlotStep]) -> str:
        """Add a link class of the distinct (owner, target) pairs along `steps`, and return the name of its inverse
        slot.

        A slot chain in a model has one term per path, whereas O3PRM has one term per instance, however many paths reach
        it.
        """
        owner, slot_names = steps[0][0], tuple(str(slot.token) for _, slot in steps)
        inverse = owner.names.allocate_name("_".join(slot_names), slot_names)
        name = self.hierarchy.names.allocate_name(f"{owner.name}_{inverse}", (owner, slot_names))
        storage = [
            self._slot_storage[output_class, slot_name]
            for (output_class, _), slot_name in zip(steps, slot_names, strict=True)
        ]
        source_columns, target_columns = (
            [build.column(entry[side], f"t{index}") for index, entry in enumerate(storage)] for side in (1, 2)
        )
        joins = [
            build.join(
                build.table(storage[index][0]),
                f"t{index}",
                build.equal(target_columns[index - 1], source_columns[index]),
            )
            for index in range(1, len(storage))
        ]
        pairs = {_OWNER_COLUMN: source_columns[0], _ITEM_COLUMN: target_columns[-1]}
        has_target = build.not_(build.is_null(target_columns[-1]))
        query = build.select(pairs, build.table(storage[0][0]), "t0", joins=joins, where=has_target, distinct=True)
        target = self.hierarchy.targets[steps[-1][1].target]
        self._add_link_class(name, f"sql: {format_sql_scalar(build.render(query))}", owner, inverse, target)
        return inverse


def get_source_slot_name(output_class: OutputClass, source: OutputClass) -> str:
    return output_class.names.allocate_name(f"as_{source.name}")


def _format_reference(owner: str, name: str, target: OutputClass, column: str, *extra_fields: tuple[str, str]) -> str:
    """Return the YAML line of a reference. The inverse is named explicitly, since its default name could shadow a
    member.
    """
    inverse = target.names.allocate_name(f"{owner}_as_{name}", owner)
    fields = [("to", target.name), ("via", column), ("inverse", inverse), *extra_fields]
    return f"{format_scalar(name)}: {format_flow_mapping((key, format_scalar(value)) for key, value in fields)}"
