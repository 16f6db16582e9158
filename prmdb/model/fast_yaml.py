"""Fast path for model files: builds ruamel.yaml nodes from libyaml, whose parser is ten times as fast.

libyaml implements YAML 1.1, so it is used only for documents that mean the same in YAML 1.2.
"""

import re
from itertools import batched
from typing import Any

import yaml
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.tag import Tag

from prmdb.model import limits

# Directives, explicit keys, tabs, unusual line breaks, byte-order marks, and indicators with no separating space.
# The pattern starts with one character class, so that the search skips quickly to the few candidates.
_UNSUPPORTED_SYNTAX = re.compile(
    r"""[%?\t\x85\u2028\u2029\ufeff\r|>\]}]
    (?: (?<=^%) | (?<=[\s\[{,]\?) | (?<=\A\?) | (?<=[\t\x85\u2028\u2029\ufeff])
      | (?<=\r)(?!\n) | (?<=[|>])[-+0-9]*\# | (?<=[\]}]): )""",
    re.MULTILINE | re.VERBOSE,
)
_TEXT_TAG, _NULL_TAG, _MERGE_TAG, _LIST_TAG, _MAPPING_TAG = (
    Tag(suffix=f"tag:yaml.org,2002:{name}") for name in ("str", "null", "merge", "seq", "map")
)
_IMPLICIT_TAGS = {
    "": _NULL_TAG,
    "~": _NULL_TAG,
    "null": _NULL_TAG,
    "Null": _NULL_TAG,
    "NULL": _NULL_TAG,
    "<<": _MERGE_TAG,
}
_COLLECTIONS = {yaml.MappingStartEvent: (MappingNode, _MAPPING_TAG), yaml.SequenceStartEvent: (SequenceNode, _LIST_TAG)}


def try_compose_fast(text: str) -> Node | None:
    """Return the root node if `text` is a single valid mapping with no anchors or tags.

    Otherwise return None, so that ruamel.yaml parses the text or reports its error.
    """
    if _UNSUPPORTED_SYNTAX.search(text):
        return None
    # The children of each open collection, after the list of the documents' roots.
    siblings: list[Node] = []
    open_lists = [siblings]
    event: Any
    try:
        for event in iter(yaml.CBaseLoader(text).get_event, None):
            event_type = type(event)
            if event_type is yaml.ScalarEvent:
                if event.anchor or event.tag:
                    return None
                value, style = event.value, event.style or None
                tag = _TEXT_TAG if style else _IMPLICIT_TAGS.get(value, _TEXT_TAG)
                siblings.append(ScalarNode(tag, value, event.start_mark, event.end_mark, style))
            elif event_type is yaml.MappingEndEvent or event_type is yaml.SequenceEndEvent:
                children, siblings = open_lists.pop(), open_lists[-1]
                siblings[-1].end_mark = event.end_mark
                if event_type is yaml.MappingEndEvent:
                    siblings[-1].value = list(batched(children, 2, strict=True))
            elif event_type in _COLLECTIONS:
                if event.anchor or event.tag or len(open_lists) >= limits.MAX_YAML_DEPTH - 1:
                    return None
                node_type, tag = _COLLECTIONS[event_type]
                siblings.append(node := node_type(tag, [], event.start_mark, None, event.flow_style))
                open_lists.append(siblings := node.value)
            elif event_type is yaml.AliasEvent:
                return None
    except yaml.YAMLError, UnicodeError:
        return None
    return siblings[0] if len(siblings) == 1 and isinstance(siblings[0], MappingNode) else None
