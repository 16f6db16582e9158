"""The O3PRM grammar, the loading of imported modules, and the lookup of declared names."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lark import Token

from prmdb.errors import ModelError, format_list, suggest_name
from prmdb.exchange import limits
from prmdb.exchange.text import format_token_location, parse_with_grammar, read_text
from prmdb.source.text_files import strip_gzip_suffix
from prmdb_sql.option_names import quote_option

_GRAMMAR = r"""
start: (import_ | type | old_type | interface | class_ | system)*
import_: "import" dotted ";"
dotted: NAME ("." NAME)*

type: "type" NAME (_own_type | extension | old_labels) ";"
old_type: (range | intervals) NAME ";"
_own_type: labels | range | intervals
labels: "labels" "(" _labels ")"
old_labels: _labels -> labels
range: "int" "(" NUMBER "," NUMBER ")"
intervals: "real" "(" NUMBER ("," NUMBER)* ")"
extension: "extends" dotted ("(" _pairs ")" | _pairs)
_pairs: _label ":" _label ("," _label ":" _label)*
_labels: _label ("," _label)*
_label: NAME | NUMBER

interface: "interface" NAME ["extends" dotted] "{" slot* "}"
class_: "class" NAME ["extends" dotted] ["implements" interfaces] "{" (parameter | slot | attribute | aggregate)* "}"
interfaces: dotted ("," dotted)*
parameter: "param" (INT | REAL) NAME "default" NUMBER ";"
slot: dotted [BRACKET "]"] _member ";"
attribute: (dotted | _own_type) _member ["dependson" chains] "{" (table | rules) "}" ";"
aggregate: dotted _member "=" NAME "(" (one_chain | "[" chains "]") ["," _label] ")" ";"
_member: NAME | WHOLE_NUMBER
chains: chain ("," chain)*
one_chain: chain -> chains
chain: link ("." link)*
link: ["(" dotted ")"] _member
table: "[" formulas "]"
rules: (pattern ":" formulas ";")+
pattern: (_label | STAR) ("," (_label | STAR))*
formulas: (NUMBER | FORMULA) ("," (NUMBER | FORMULA))*

system: "system" NAME "{" (instance | assignment)* "}"
instance: items NAME ["(" settings ")"] ";"
settings: NAME "=" NUMBER ("," NAME "=" NUMBER)*
assignment: items ("=" | "+=") item ";"
items: item ("." item)*
item: NAME ["[" WHOLE_NUMBER "]"]

INT: "int"
REAL: "real"
STAR: "*"
BRACKET: "["
NAME: /[A-Za-z_][A-Za-z0-9_]*/
WHOLE_NUMBER: /[0-9]+/
NUMBER: /[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?/
FORMULA: /"[^"]*"|'[^']*'/
_PLAIN: /[^*\/]++|\*(?!\/)|\/(?!\*)/
COMMENT: /\/\/[^\n]*/ | "/*" (_PLAIN | "/*" _PLAIN* "*/")* "*/"
%ignore COMMENT
%ignore /\s+/
"""


class O3Module(NamedTuple):
    """One parsed file. `name` is the dotted name used in imports, `file_name` is for messages, and `units` are its
    top-level parse trees.
    """

    name: str
    file_name: str
    units: Sequence[Any]

    def get_location(self, token: Token) -> str:
        return format_token_location(self.file_name, token)


def read_modules(path: Path, classpath: Sequence[Path], encoding: str | None = None) -> list[O3Module]:
    """Parse the file at `path`, then its transitive imports, searching `classpath` and then the file's directory."""
    roots = [*classpath, path.parent]
    modules: list[O3Module] = []
    queue = [(path, _get_module_name(path, roots), path.name)]
    visited, total_size = {path.resolve()}, 0
    for module_path, name, display_name in queue:
        text = read_text(module_path, limits.MAX_O3PRM_BYTES, encoding=encoding)
        limits.check_limit(
            limits.MAX_O3PRM_BYTES, total_size := total_size + len(text), "bytes in all the files", display_name
        )
        modules.append(
            module := O3Module(name, display_name, parse_with_grammar(_GRAMMAR, text, display_name).children)
        )
        for name_tokens in (unit.children[0].children for unit in module.units if unit.data == "import_"):
            relative_path, location = Path(*name_tokens).with_suffix(".o3prm"), module.get_location(name_tokens[0])
            imported_path = _find_import(relative_path, roots, location)
            if imported_path.resolve() not in visited:
                visited.add(imported_path.resolve())
                limits.check_limit(limits.MAX_O3PRM_FILES, len(visited), "files", location)
                queue.append((imported_path, ".".join(name_tokens), relative_path.as_posix()))
    return modules


def _get_module_name(path: Path, roots: Sequence[Path]) -> str:
    absolute_path = strip_gzip_suffix(path.parent.resolve() / path.name).with_suffix("")
    return next(
        ".".join(absolute_path.relative_to(root).parts)
        for root in map(Path.resolve, roots)
        if root in absolute_path.parents
    )


def _find_import(relative_path: Path, roots: Sequence[Path], location: str) -> Path:
    candidates = (root / f"{relative_path}{suffix}" for root in roots for suffix in ("", ".gz"))
    if path := next(filter(os.path.isfile, candidates), None):
        return path
    problem = f"there is no {relative_path.as_posix()} in {format_list(dict.fromkeys(roots))}"
    raise ModelError(location, problem, f"add the root directory of the import with {quote_option('classpath')}")


class O3Declaration(NamedTuple):
    """The parse tree of a type, interface or class. `token` is its name."""

    module: O3Module
    token: Token
    tree: Any

    @property
    def full_name(self) -> str:
        return f"{self.module.name}.{self.token}"

    @property
    def location(self) -> str:
        return self.module.get_location(self.token)


class DeclarationIndex:
    """The types, interfaces and classes of all modules, indexed by name."""

    def __init__(self, modules: Sequence[O3Module]) -> None:
        self.by_full_name: dict[str, O3Declaration] = {}
        self._by_short_name: dict[str, list[O3Declaration]] = defaultdict(list)
        for module in modules:
            for unit in (unit for unit in module.units if unit.data not in ("import_", "system")):
                if unit.data == "old_type":
                    unit.data, unit.children = "type", unit.children[::-1]
                declaration = O3Declaration(module, unit.children[0], unit)
                if (
                    self.by_full_name.setdefault(declaration.full_name, declaration) is not declaration
                    or declaration.token == "boolean"
                ):
                    raise ModelError(declaration.location, f"{declaration.token} is declared already", "rename it")
                limits.check_limit(
                    limits.MAX_DECLARATIONS,
                    len(self.by_full_name),
                    "types, interfaces and classes",
                    declaration.location,
                )
                self._by_short_name[declaration.token].append(declaration)

    def find_declaration(self, name_tokens: Sequence[Token], module: O3Module) -> O3Declaration:
        """Resolve a dotted name: as a full name, then relative to `module`, then as the suffix of exactly one full
        name.
        """
        name, location = ".".join(name_tokens), module.get_location(name_tokens[0])
        if declaration := self.by_full_name.get(name) or self.by_full_name.get(f"{module.name}.{name}"):
            return declaration
        matches = [
            candidate
            for candidate in self._by_short_name.get(name_tokens[-1], ())
            if candidate.full_name.endswith(f".{name}")
        ]
        if not matches:
            fix = suggest_name(name_tokens[-1], ["boolean", *self._by_short_name])
            raise ModelError(location, f"there is no type, interface or class {name}", fix)
        if matches[1:]:
            raise ModelError(
                location,
                f"{name} may be {format_list(candidate.full_name for candidate in matches)}",
                "use the fully qualified name",
            )
        return matches[0]
