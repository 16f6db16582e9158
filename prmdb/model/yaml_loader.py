"""Loads a YAML 1.2 file as a node tree that keeps line numbers and the source text of scalars."""

import warnings
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError

from prmdb.errors import ModelError
from prmdb.model import limits
lazy from prmdb.model.fast_yaml import try_compose_fast

_SYNTAX_FIX = (
    "indent with spaces, and put an expression in double quotes if it starts with a quote or a bracket, "
    "contains `: `, or is inside { } or [ ]"
)
# The characters that each node adds to the alias-expanded size of a file, in addition to its text.
_NODE_OVERHEAD_CHARACTERS = 8
# Above this length, libyaml saves more time than it takes to import.
_FAST_PARSER_MIN_CHARACTERS = 5_000


def read_model_text(path: Path) -> str:
    """Return the contents of the model file at `path`, which must be UTF-8 and within `MAX_FILE_BYTES`."""
    try:
        with path.open("rb") as stream:
            content = stream.read(limits.MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ModelError(str(path), f"cannot read the model file: {cause}", "give the path of a YAML file") from None
    if len(content) > limits.MAX_FILE_BYTES:
        raise ModelError(
            str(path),
            f"a model file may hold at most {limits.MAX_FILE_BYTES:,} bytes",
            "give the YAML file as the model, and keep long lists of rows in tables",
        )
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ModelError(f"{path.name}:{line}", "the model file is not UTF-8 text", "save it as UTF-8") from None


def compose_yaml(text: str, file_name: str, prefer_libyaml: bool = False) -> Node:
    """Parse `text` and return its root node. `file_name` is used in error locations.

    `prefer_libyaml` tries the fast parser on a short text too. It suits a process that may load several models.
    """
    if (prefer_libyaml or len(text) > _FAST_PARSER_MIN_CHARACTERS) and (fast_root := try_compose_fast(text)):
        return fast_root
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = limits.MAX_YAML_DEPTH
    try:
        with warnings.catch_warnings(action="ignore", category=ReusedAnchorWarning):
            root = yaml.compose(text)
    except MaxDepthExceededError as error:
        raise _make_depth_error(f"{file_name}:{error.problem_mark.line + 1}") from None
    except MarkedYAMLError as error:
        raise _make_syntax_error(error, file_name) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ModelError(
            f"{file_name}:{line}", f"YAML cannot hold the character U+{error.character:04X}", "remove it"
        ) from None
    except (AssertionError, ValueError, OverflowError) as error:
        # ruamel.yaml reports an unknown %YAML version and an escape beyond Unicode with these.
        raise ModelError(file_name, f"this is not YAML 1.2: {error}", "check its % lines and its \\ escapes") from None
    if root is None:
        raise ModelError(f"{file_name}:1", "the model file is empty", "start it with `classes:`")
    _check_aliases(root, file_name)
    return root


def _make_syntax_error(error: MarkedYAMLError, file_name: str) -> ModelError:
    mark = error.problem_mark or error.context_mark
    context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    return ModelError(f"{file_name}:{mark.line + 1}", f"this is not valid YAML: {error.problem}{context}", _SYNTAX_FIX)


def _make_depth_error(location: str) -> ModelError:
    return ModelError(
        location,
        f"the YAML nests more than {limits.MAX_YAML_DEPTH} deep, or contains itself",
        "reduce the nesting, and remove recursive aliases",
    )


def _check_aliases(root: Node, file_name: str) -> None:
    """Raise if expanding the aliases under `root` would exceed the depth limit or the size limit."""
    seen: set[int] = set()
    aliased_characters = 0
    stack = [(root, 1)]
    while stack:
        node, depth = stack.pop()
        if depth > limits.MAX_YAML_DEPTH:
            raise _make_depth_error(f"{file_name}:{node.start_mark.line + 1}")
        if id(node) in seen:
            aliased_characters += _NODE_OVERHEAD_CHARACTERS + len(node.value)
        if aliased_characters > limits.MAX_ALIASED_CHARACTERS:
            raise ModelError(
                f"{file_name}:{node.start_mark.line + 1}",
                f"aliases repeat more than {limits.MAX_ALIASED_CHARACTERS:,} characters",
                "use fewer aliases of aliases",
            )
        seen.add(id(node))
        if not isinstance(node, ScalarNode):
            children = (
                [element for pair in node.value for element in pair] if isinstance(node, MappingNode) else node.value
            )
            stack += [(child, depth + 1) for child in children]
