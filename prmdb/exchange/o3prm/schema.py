"""Semantic analysis of O3PRM classes and interfaces: name resolution, inherited members and validation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lark import Token

from prmdb.errors import ModelError, format_list, suggest_name
from prmdb.exchange import limits
from prmdb.exchange.network import find_cycle
from prmdb.exchange.o3prm.syntax import DeclarationIndex, O3Declaration, O3Module
from prmdb.exchange.o3prm.types import BOOLEAN_TYPE, O3Type, parse_finite_number, read_type


class O3Slot(NamedTuple):
    """A reference slot. `token` is its name."""

    token: Token
    target: O3Class
    is_multiple: bool


class O3Parameter(NamedTuple):
    """A numeric class parameter, which each instance may override. `token` is its name."""

    token: Token
    default: float
    is_integer: bool


class O3Attribute(NamedTuple):
    """An attribute. `token` is its name, and `definition` its parse tree, or None in an interface."""

    token: Token
    type: O3Type
    owner: O3Class
    definition: Any = None


O3Member = O3Slot | O3Parameter | O3Attribute


class O3SlotChain(NamedTuple):
    """A chain of slot `names` that ends in an attribute, whose value is read as `type`."""

    names: tuple[str, ...]
    type: O3Type
    is_multiple: bool
    location: str


class O3Class:
    """A class or an interface. `supertypes` is the ordered set of all that it can substitute for, starting with
    itself.
    """

    def __init__(self, declaration: O3Declaration) -> None:
        self.name, self.module, self.location = str(declaration.token), declaration.module, declaration.location
        self.is_interface = declaration.tree.data == "interface"
        self.extends: O3Class | None = None
        self.implements: list[O3Class] = []
        self.supertypes: dict[O3Class, None] = {self: None}
        self.members: dict[str, O3Member] = {}

    def get_member(self, token: Token, member_type: Any, module: O3Module) -> Any:
        """Return the member named `token`. Raise ModelError, located in `module`, unless it exists and is a
        `member_type`.
        """
        if isinstance(member := self.members.get(token), member_type):
            return member
        description = "reference" if member_type is O3Slot else member_type.__name__.lower()
        known_names = [name for name, candidate in self.members.items() if isinstance(candidate, member_type)]
        raise ModelError(
            module.get_location(token), f"{self.name} has no {description} {token}", suggest_name(token, known_names)
        )

    def get_attributes(self) -> list[O3Attribute]:
        return [member for member in self.members.values() if isinstance(member, O3Attribute)]


class O3Schema:
    """The resolved and validated types, classes and interfaces of a set of modules."""

    def __init__(self, modules: Sequence[O3Module]) -> None:
        self._declarations = DeclarationIndex(modules)
        self._definitions: dict[str, O3Type | O3Class] = {}
        self._depths: dict[O3Type | O3Class, int] = {BOOLEAN_TYPE: 1}
        self._resolution_stack: list[str] = []
        resolved = [
            (self._resolve_declaration(declaration), declaration)
            for declaration in self._declarations.by_full_name.values()
        ]
        trees = {o3_class: declaration.tree for o3_class, declaration in resolved if isinstance(o3_class, O3Class)}
        # In topological order: a class follows those that it extends or implements.
        self.classes = [definition for definition in self._definitions.values() if isinstance(definition, O3Class)]
        member_count = 0
        for o3_class in self.classes:
            self._add_members(o3_class, trees[o3_class].children[2 if o3_class.is_interface else 3 :])
            member_count += len(o3_class.members)
            limits.check_limit(
                limits.MAX_VARIABLES, member_count, "members of classes, with those inherited", o3_class.location
            )
        for o3_class in self.classes:
            _check_overrides(o3_class)
            _check_acyclic(o3_class)

    def find_definition(self, name_tokens: Sequence[Token], module: O3Module) -> O3Type | O3Class:
        return (
            BOOLEAN_TYPE
            if list(name_tokens) == ["boolean"]
            else self._resolve_declaration(self._declarations.find_declaration(name_tokens, module))
        )

    def find_class(self, name_tokens: Sequence[Token], module: O3Module, is_interface: bool = False) -> O3Class:
        if (
            isinstance(definition := self.find_definition(name_tokens, module), O3Class)
            and definition.is_interface == is_interface
        ):
            return definition
        expected = "an interface" if is_interface else "a class"
        raise ModelError(
            module.get_location(name_tokens[0]), f"{definition.name} is not {expected}", f"name {expected}"
        )

    def _find_type(self, name_tree: Any, module: O3Module) -> O3Type:
        if isinstance(definition := self.find_definition(name_tree.children, module), O3Type):
            return definition
        raise ModelError(module.get_location(name_tree.children[0]), f"{definition.name} is not a type", "name a type")

    def _resolve_declaration(self, declaration: O3Declaration) -> O3Type | O3Class:
        if (name := declaration.full_name) not in self._definitions:
            if name in self._resolution_stack:
                raise ModelError(
                    declaration.location, f"{declaration.token} extends itself", "remove the inheritance cycle"
                )
            self._resolution_stack.append(name)
            limits.check_limit(
                limits.MAX_DEPTH, len(self._resolution_stack), "levels of inheritance", declaration.location
            )
            definition, bases = (self._build_type if declaration.tree.data == "type" else self._build_class)(
                declaration
            )
            self._depths[definition] = 1 + max((self._depths[base] for base in bases if base), default=0)
            limits.check_limit(
                limits.MAX_DEPTH, self._depths[definition], "levels of inheritance", declaration.location
            )
            self._definitions[self._resolution_stack.pop()] = definition
        return self._definitions[name]

    def _build_type(self, declaration: O3Declaration) -> tuple[O3Type, list[Any]]:
        module, token, body = declaration.module, declaration.token, declaration.tree.children[1]
        supertype = self._find_type(body.children[0], module) if body.data == "extension" else None
        return read_type(str(token), body, module, supertype), [supertype]

    def _build_class(self, declaration: O3Declaration) -> tuple[O3Class, list[Any]]:
        o3_class, module, children = O3Class(declaration), declaration.module, declaration.tree.children
        if children[1]:
            o3_class.extends = self.find_class(children[1].children, module, o3_class.is_interface)
        if not o3_class.is_interface and children[2]:
            o3_class.implements = [
                self.find_class(name_tree.children, module, True) for name_tree in children[2].children
            ]
        for base in filter(None, [o3_class.extends, *o3_class.implements]):
            o3_class.supertypes |= base.supertypes
        return o3_class, [o3_class.extends, *o3_class.implements]

    def _add_members(self, o3_class: O3Class, trees: Sequence[Any]) -> None:
        declared_members: dict[str, O3Member] = {}
        for member in (self._build_member(o3_class, tree) for tree in trees):
            if declared_members.setdefault(str(member.token), member) is not member:
                raise ModelError(
                    o3_class.module.get_location(member.token),
                    f"{o3_class.name} has {member.token} twice",
                    "rename one",
                )
        o3_class.members = {**(o3_class.extends.members if o3_class.extends else {}), **declared_members}

    def _build_member(self, o3_class: O3Class, tree: Any) -> O3Member:
        module, (first, second, *rest) = o3_class.module, tree.children
        if tree.data == "parameter":
            return O3Parameter(second, parse_parameter_value(rest[0], first == "int", module), first == "int")
        if tree.data != "slot":
            is_named = first.data == "dotted"
            attribute_type = self._find_type(first, module) if is_named else read_type(str(second), first, module)
            return O3Attribute(second, attribute_type, o3_class, tree)
        token, definition = rest[0], self.find_definition(first.children, module)
        if isinstance(definition, O3Class):
            return O3Slot(token, definition, second is not None)
        if second is not None:
            raise ModelError(
                module.get_location(token), f"{definition.name} is a type, so cannot be an array", "remove the `[]`"
            )
        if not o3_class.is_interface:
            raise ModelError(
                module.get_location(token), f"{token} has no probabilities", "add them, as in {[0.5, 0.5]}"
            )
        return O3Attribute(token, definition, o3_class)

    def resolve_chain(self, o3_class: O3Class, tree: Any) -> O3SlotChain:
        """Resolve the parsed slot chain `tree` from `o3_class`, including a cast of its final attribute."""
        module, is_multiple = o3_class.module, False
        *links, (cast, last) = (link.children for link in tree.children)
        limits.check_limit(limits.MAX_DEPTH, len(links), "references in a chain", module.get_location(last))
        for link_cast, token in links:
            if link_cast:
                raise ModelError(
                    module.get_location(token), f"the reference {token} is cast", "cast the attribute alone"
                )
            slot = o3_class.get_member(token, O3Slot, module)
            o3_class, is_multiple = slot.target, is_multiple or slot.is_multiple
        declared_type = o3_class.get_member(last, O3Attribute, module).type
        if (
            target_type := self._find_type(cast, module) if cast else declared_type
        ) not in declared_type.get_ancestors():
            fix = f"cast it to one of {format_list(supertype.name for supertype in declared_type.get_ancestors())}"
            raise ModelError(
                module.get_location(last), f"{last} is a {declared_type.name}, and so not a {target_type.name}", fix
            )
        return O3SlotChain(
            (*(str(token) for _, token in links), str(last)), target_type, is_multiple, module.get_location(last)
        )


def parse_parameter_value(token: Token, is_integer: bool, module: O3Module) -> float:
    if (value := parse_finite_number(token, module)) % 1 and is_integer:
        raise ModelError(
            module.get_location(token), f"the parameter is an int, and {token} is not", "use a whole number"
        )
    return value


def get_parent_trees(attribute: O3Attribute) -> list[Any]:
    """Return the parse tree of each parent chain of `attribute`."""
    chains = attribute.definition and attribute.definition.children[2 + (attribute.definition.data == "aggregate")]
    return chains.children if chains else []


def _is_valid_override(override: O3Member | None, inherited: O3Member) -> bool:
    if isinstance(override, O3Slot) and isinstance(inherited, O3Slot):
        return override.is_multiple == inherited.is_multiple and inherited.target in override.target.supertypes
    if isinstance(override, O3Attribute) and isinstance(inherited, O3Attribute):
        return inherited.type in override.type.get_ancestors()
    return isinstance(override, O3Parameter) and isinstance(inherited, O3Parameter)


def _check_overrides(o3_class: O3Class) -> None:
    """Raise ModelError unless `o3_class` has a compatible member for each member of its superclass and interfaces."""
    for base in filter(None, [o3_class.extends, *o3_class.implements]):
        for name, inherited in base.members.items():
            if not _is_valid_override(override := o3_class.members.get(name), inherited):
                is_declared_here = override and not (
                    o3_class.extends and o3_class.extends.members.get(name) is override
                )
                location = (
                    o3_class.module.get_location(override.token) if override and is_declared_here else o3_class.location
                )
                problem = f"{o3_class.name} has no {name} that is compatible with {base.name}.{name}"
                raise ModelError(location, problem, "declare it with the same type, or a subtype of that")


def _check_acyclic(o3_class: O3Class) -> None:
    attributes = {str(attribute.token): attribute for attribute in o3_class.get_attributes()}
    parents = {
        name: [str(tree.children[0].children[1]) for tree in get_parent_trees(attribute) if len(tree.children) == 1]
        for name, attribute in attributes.items()
    }
    if cycle := find_cycle(parents):
        first = attributes[cycle[0]]
        problem = f"in {o3_class.name}, there is a cycle through {format_list(cycle[1:])}"
        raise ModelError(first.owner.module.get_location(first.token), problem, "remove a parent")
