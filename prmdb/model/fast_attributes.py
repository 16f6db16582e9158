"""Fast path for the attributes of a wide model: parses a plain table straight from its YAML nodes.

Each distinct list of states and each distinct expression is parsed once, and its attributes share the result.
"""

from collections.abc import Hashable, Mapping

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from prmdb.errors import ModelError, SeveralErrors
from prmdb.model.fast_expressions import try_parse_fast
from prmdb.model.spec import (
    AttributeSpec,
    BernoulliSpec,
    CategoricalSpec,
    DistributionCase,
    DistributionSpec,
    ParsedExpression,
    State,
    StoredCptSpec,
    format_state,
)
from prmdb.model.states import BOOLEAN_STATES, DeclaredStates, parse_states
from prmdb.model.yaml_nodes import YamlEntry

_PLAIN_KEYS = frozenset({"states", "observed", "p"})

# Declared states, and the state that each usual spelling of a mapping key denotes.
type _Domain = tuple[DeclaredStates, Mapping[str, State]]


class _NotPlainError(Exception):
    """A declaration needs the general parser."""


def _make_domain(states: DeclaredStates) -> _Domain:
    # `<<` merges mappings, and a parenthesis may belong to an expression that YAML has split.
    labels = {format_state(state): state for state in states}
    return states, {label: state for label, state in labels.items() if label != "<<" and "(" not in label}


def _get_members(node: Node) -> dict[str, Node]:
    """Return the values of a mapping that has distinct scalar keys, and at least one."""
    if type(node) is MappingNode:
        members = {key.value: value for key, value in node.value if type(key) is ScalarNode}
        if len(members) == len(node.value) > 0:
            return members
    raise _NotPlainError


class PlainAttributeParser:
    """Parses attributes that override nothing, and have only `states`, `observed` and a `p` of simple expressions."""

    def __init__(self) -> None:
        self._boolean_domain = _make_domain(BOOLEAN_STATES)
        self._domains: dict[Hashable, _Domain] = {}
        self._expressions: dict[str, ParsedExpression] = {}

    def try_parse_attribute(self, entry: YamlEntry) -> AttributeSpec | None:
        """Return exactly what the general parser would return for `entry`, or None if `entry` needs that parser."""
        if entry.may_have_tags:
            return None
        try:
            fields = _get_members(entry.node)
            if "p" not in fields or not _PLAIN_KEYS.issuperset(fields):
                return None
            domain = self._parse_domain(fields["states"], entry) if "states" in fields else self._boolean_domain
            observed = self._parse_expression(fields["observed"], entry) if "observed" in fields else None
            cases = self._parse_cases(fields["p"], domain, entry)
        except _NotPlainError, ModelError, SeveralErrors:
            return None
        return AttributeSpec(entry.name, entry.key_location, domain[0], observed, observed is None, None, cases, False)

    def _parse_domain(self, node: Node, entry: YamlEntry) -> _Domain:
        if type(node) is not SequenceNode:
            return _make_domain(parse_states(entry._replace(node=node)))
        items = [(item.value, item.style) for item in node.value if type(item) is ScalarNode]
        if (key := (node.flow_style, len(node.value), *items)) not in self._domains:
            self._domains[key] = _make_domain(parse_states(entry._replace(node=node)))
        return self._domains[key]

    def _parse_expression(self, node: Node, entry: YamlEntry) -> ParsedExpression:
        if type(node) is not ScalarNode:
            raise _NotPlainError
        if (parsed := self._expressions.get(text := node.value)) is None:
            if "(" in text or (parsed := try_parse_fast(text, "")) is None:
                raise _NotPlainError
            self._expressions[text] = parsed
        return ParsedExpression(parsed.tree, parsed.chains, text, entry.format_location(node.start_mark.line))

    def _parse_cases(self, node: Node, domain: _Domain, entry: YamlEntry) -> tuple[DistributionCase, ...]:
        if type(node) is not SequenceNode or not node.value:
            return (DistributionCase(None, self._parse_distribution(node, domain, entry)),)
        cases = []
        for item in node.value:
            if len(_get_members(item)) > 1:
                raise _NotPlainError
            ((key, body),) = item.value
            # `else` is a keyword, so anywhere else it is no simple expression.
            condition = None if key.value == "else" and item is node.value[-1] else self._parse_expression(key, entry)
            cases.append(DistributionCase(condition, self._parse_distribution(body, domain, entry)))
        return tuple(cases)

    def _parse_distribution(self, node: Node, domain: _Domain, entry: YamlEntry) -> DistributionSpec:
        states, states_by_label = domain
        if type(node) is ScalarNode and states is BOOLEAN_STATES:
            return BernoulliSpec(self._parse_expression(node, entry))
        members, location = _get_members(node), entry.format_location(node.start_mark.line)
        if members.keys() <= states_by_label.keys():
            values = {states_by_label[label]: self._parse_expression(value, entry) for label, value in members.items()}
            return CategoricalSpec(values, False, location)
        if members.keys() != {"table", "on"} or type(table := members["table"]) is not ScalarNode:
            raise _NotPlainError
        columns = _get_members(members["on"])
        on = {name.lower(): self._parse_expression(value, entry) for name, value in columns.items()}
        if (
            len(on) < len(columns)
            or table.value.lower() == "null"
            or not all(map(str.isidentifier, (table.value, *on)))
        ):
            raise _NotPlainError
        return StoredCptSpec(table.value, on, location)
