"""An O3PRM system: its instances, their parameter values, and the pairs of instances that each slot links.

Instances are identified by dense ids, in declaration order.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import (
    FloatArray,
    IntArray,
    compute_unique,
    concat_ints,
    concat_ranges,
    expand_segments,
    mark_run_starts,
)
from prmdb.errors import ModelError, suggest_name
from prmdb.exchange import limits
from prmdb.exchange.o3prm.schema import O3Class, O3Parameter, O3Schema, O3Slot, O3SlotChain, parse_parameter_value
from prmdb.exchange.o3prm.syntax import O3Module
from prmdb.exchange.text import parse_integer


class InstanceGroup(NamedTuple):
    """The declaration of one instance, or of an array of instances."""

    o3_class: O3Class
    instance_ids: range
    is_array: bool
    parameter_values: dict[str, float]
    location: str


class O3System:
    """The instances of a system and their references. `keys` holds the name of each instance, by id."""

    def __init__(self) -> None:
        self.groups: dict[str, InstanceGroup] = {}
        self.keys: list[str] = []
        self._groups_by_class: dict[O3Class, list[InstanceGroup]] = defaultdict(list)
        self._assignments: dict[str, list[tuple[range, range, str]]] = defaultdict(list)
        self._pairs_by_slot: dict[str, tuple[IntArray, IntArray]] = {}

    def add_instances(
        self, name: str, o3_class: O3Class, size: int | None, parameter_values: dict[str, float], location: str
    ) -> None:
        """Declare an array of `size` instances of `o3_class`, or a single instance if `size` is None."""
        if name in self.groups:
            raise ModelError(location, f"there is an instance {name} already", "rename one")
        instance_ids = range(len(self.keys), len(self.keys) + (1 if size is None else size))
        limits.check_limit(limits.MAX_INSTANCES, instance_ids.stop, "instances", location)
        # As in aGrUM, the element of a one-element array has the name of the array.
        self.keys += [name] if len(instance_ids) == 1 else (f"{name}[{index}]" for index in range(len(instance_ids)))
        self.groups[name] = InstanceGroup(o3_class, instance_ids, size is not None, parameter_values, location)
        self._groups_by_class[o3_class].append(self.groups[name])

    def load_statements(self, tree: Any, schema: O3Schema, module: O3Module) -> None:
        """Apply the declarations, and then the assignments, of the parsed system `tree`."""
        for statement in (child for child in tree.children[1:] if child.data == "instance"):
            self._add_declaration(statement.children, schema, module)
        link_count = 0
        for left, right in (child.children for child in tree.children[1:] if child.data == "assignment"):
            location = module.get_location(right.children[0])
            if len(left.children) != 2 or left.children[1].children[1]:
                raise ModelError(location, "this is not an assignment", "write it as in `computer.room = office;`")
            (owner_class, owner_ids), (target_class, target_ids) = (
                self._resolve_instances(left.children[0], module),
                self._resolve_instances(right, module),
            )
            slot = owner_class.get_member(left.children[1].children[0], O3Slot, module)
            if slot.target not in target_class.supertypes:
                problem = f"{slot.token} needs a {slot.target.name}, and {right.children[0]} is a {target_class.name}"
                raise ModelError(location, problem, "assign another instance")
            limits.check_limit(
                limits.MAX_LINKS, link_count := link_count + len(owner_ids) * len(target_ids), "links", location
            )
            self._assignments[str(slot.token)].append((owner_ids, target_ids, "" if slot.is_multiple else location))
        for name in self._assignments:
            self._build_slot_pairs(name)

    def _add_declaration(self, children: Sequence[Any], schema: O3Schema, module: O3Module) -> None:
        (name_tokens, sizes), name = zip(*(child.children for child in children[0].children), strict=True), children[1]
        o3_class, location = schema.find_class(name_tokens, module), module.get_location(name)
        if any(sizes[:-1]):
            raise ModelError(location, "this is not a declaration", "write it as in `Printer[3] printers;`")
        argument_tokens = children[2].children if children[2] else []
        parameter_values = {
            str(name_token): parse_parameter_value(
                value, o3_class.get_member(name_token, O3Parameter, module).is_integer, module
            )
            for name_token, value in zip(argument_tokens[::2], argument_tokens[1::2], strict=True)
        }
        if 2 * len(parameter_values) < len(argument_tokens):
            raise ModelError(location, "a parameter is set twice", "set each once")
        self.add_instances(
            str(name), o3_class, sizes[-1] and parse_integer(sizes[-1], location), parameter_values, location
        )

    def _resolve_instances(self, item: Any, module: O3Module) -> tuple[O3Class, range]:
        """Return the class and the ids of the instances that `item` names: a whole group, or one array element."""
        name, index = item.children
        if not (group := self.groups.get(name)):
            raise ModelError(module.get_location(name), f"there is no instance {name}", suggest_name(name, self.groups))
        if index is None:
            return group.o3_class, group.instance_ids
        if not group.is_array or (position := parse_integer(index, module.get_location(name))) >= len(
            group.instance_ids
        ):
            fix = f"use an index below {len(group.instance_ids)}" if group.is_array else "remove the index"
            raise ModelError(module.get_location(name), f"there is no {name}[{index}]", fix)
        return group.o3_class, group.instance_ids[position : position + 1]

    def _build_slot_pairs(self, slot_name: str) -> None:
        """Compute the (owner, target) pairs of `slot_name`, and check that a single-valued slot has at most one target.

        A slot holds a set, so `=` adds a target as `+=` does, and repeating an assignment has no effect.
        """
        instance_count, assignments = len(self.keys), self._assignments[slot_name]
        codes = (
            np.add.outer(_range_to_array(owner_ids) * instance_count, _range_to_array(target_ids))
            for owner_ids, target_ids, _ in assignments
        )
        self._pairs_by_slot[slot_name] = owner_ids, _ = np.divmod(
            compute_unique(concat_ints(*codes)), max(instance_count, 1)
        )
        has_multiple_targets = np.zeros(instance_count, bool)
        has_multiple_targets[owner_ids[~mark_run_starts(owner_ids)]] = True
        for instance_ids, _, location in reversed(assignments):
            if (
                location
                and (
                    invalid_indices := np.flatnonzero(has_multiple_targets[instance_ids.start : instance_ids.stop])
                ).size
            ):
                problem = (
                    f"{self.keys[instance_ids[invalid_indices[0]]]}.{slot_name} holds one instance, "
                    f"and is given several"
                )
                raise ModelError(location, problem, "assign it once, or declare it with `[]`")

    def get_instance_ids(self, o3_classes: Sequence[O3Class]) -> IntArray:
        return concat_ints(
            *(
                _range_to_array(group.instance_ids)
                for o3_class in o3_classes
                for group in self._groups_by_class[o3_class]
            )
        )

    def get_parameter_values(self, o3_classes: Sequence[O3Class], name: str) -> FloatArray:
        """Return the value of the parameter `name` for each instance, in the order of `get_instance_ids`."""
        groups = [
            (group, o3_class.members[name]) for o3_class in o3_classes for group in self._groups_by_class[o3_class]
        ]
        values = [
            group.parameter_values.get(name, member.default)
            for group, member in groups
            if isinstance(member, O3Parameter)
        ]
        return np.repeat(np.array(values, float), [len(group.instance_ids) for group, _ in groups])

    def get_slot_pairs(self, slot_name: str, owner_ids: IntArray) -> tuple[IntArray, IntArray]:
        """Return the links of `slot_name` from `owner_ids`, as arrays of indices into `owner_ids` and of target ids."""
        source_ids, target_ids = self._pairs_by_slot.get(slot_name, (concat_ints(), concat_ints()))
        starts = np.searchsorted(source_ids, owner_ids)
        sizes = np.searchsorted(source_ids, owner_ids, "right") - starts
        return expand_segments(sizes)[0], target_ids[concat_ranges(starts, sizes)]

    def check_chain_assigned(self, o3_class: O3Class, chain: O3SlotChain) -> None:
        """Raise ModelError if `chain`, from any instance of `o3_class`, reaches an unassigned single-valued slot."""
        instance_ids = self.get_instance_ids([o3_class])
        for name in chain.names[:-1]:
            slot, (owner_indices, target_ids) = o3_class.members[name], self.get_slot_pairs(name, instance_ids)
            assert isinstance(slot, O3Slot)
            if not slot.is_multiple and len(owner_indices) < len(instance_ids):
                key = self.keys[np.delete(instance_ids, owner_indices)[0]]
                location, problem = self.groups[key.partition("[")[0]].location, f"{key}.{name} is not assigned"
                raise ModelError(
                    location, f"{problem}, and {chain.location} reads it", f"add `{key}.{name} = …;` to a system"
                )
            o3_class, instance_ids = slot.target, compute_unique(target_ids)


def _range_to_array(instance_ids: range) -> IntArray:
    return np.arange(instance_ids.start, instance_ids.stop)
