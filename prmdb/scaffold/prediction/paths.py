"""Slot chains from the target's class, and the SQL joins that follow them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from sqlglot import exp

from prmdb.scaffold.foreign_keys import ForeignKeyCandidate
from prmdb.scaffold.outline import ClassOutline
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database

MAX_DEPTH = 3
MAX_PATHS = 60
# A path that fans out a second time can have quadratically many rows. With more than this, it is not searched.
_MAX_FAN_OUT_ROWS = 1_000_000


class Step(NamedTuple):
    """The `reference` of the table `referrer`, followed forwards or backwards. It leads to `table`, by `name`.

    It `is_many` if it can lead to several rows, and `is_shared` if several rows can lead to one.
    """

    name: str
    table: str
    referrer: str
    reference: str
    is_inverse: bool
    is_many: bool
    is_shared: bool


Path = tuple[Step, ...]


class SchemaGraph:
    """The references among `outlines`, as seen from the table `root`."""

    def __init__(self, outlines: Mapping[str, ClassOutline], root: str) -> None:
        self.outlines = outlines
        self.root = root
        self._aliases: dict[Path, str] = {}
        self.steps_by_table: dict[str, list[Step]] = {table: [] for table in outlines}
        for table, outline in outlines.items():
            for name, foreign_key in outline.references.items():
                inverse_name, is_many = outline.inverse_names[name], not foreign_key.is_one_to_one
                self.steps_by_table[table].append(Step(name, foreign_key.target, table, name, False, False, is_many))
                self.steps_by_table[foreign_key.target].append(
                    Step(inverse_name, table, table, name, True, is_many, False)
                )

    def get_outline(self, path: Path) -> ClassOutline:
        """Return the class at the end of `path`."""
        return self.outlines[path[-1].table if path else self.root]

    def get_foreign_key(self, step: Step) -> ForeignKeyCandidate:
        return self.outlines[step.referrer].references[step.reference]

    def get_steps(self, path: Path) -> list[Step]:
        """Return every step from the end of `path`."""
        return self.steps_by_table[self.get_outline(path).profile.name]

    def follow_chain(self, names: Sequence[str]) -> tuple[Path, str | None]:
        """Return the path that the leading `names` spell, and the column that the last name is on it, if any."""
        path: Path = ()
        for name in names:
            if not (step := next((step for step in self.get_steps(path) if step.name.lower() == name.lower()), None)):
                break
            path = (*path, step)
        remaining_names = [name.lower() for name in names[len(path) :]]
        columns = self.get_outline(path).profile.columns
        return path, next((column for column in columns if [column.lower()] == remaining_names), None)

    def get_alias(self, path: Path) -> str:
        """Return the SQL alias of the row at the end of `path`."""
        return self._aliases.setdefault(path, f"p{len(self._aliases)}")

    def iter_extensions(self, path: Path) -> Iterator[Path]:
        """Yield `path` with each further step, except one that leads straight back to the previous row."""
        for step in self.get_steps(path):
            is_reversal = path and (step.referrer, step.reference, not step.is_inverse) == path[-1][2:5]
            if len(path) < MAX_DEPTH and (not is_reversal or step.is_many):
                yield (*path, step)

    def list_forward_paths(self, path: Path) -> list[Path]:
        """Return `path` and its extensions by forward steps, shortest first."""
        paths = [path]
        for shorter in paths:
            paths += (longer for longer in self.iter_extensions(shorter) if not longer[-1].is_inverse)
        return paths[:MAX_PATHS]

    def list_range_paths(self) -> list[Path]:
        """Return the paths that end in an inverse step, shortest first. An aggregate ranges over such a path."""
        paths: list[Path] = [()]
        for shorter in paths:
            paths += self.iter_extensions(shorter)
        return [path for path in paths if path and path[-1].is_inverse]

    def build_joins(self, paths: Iterable[Path], start: Path = ()) -> list[exp.Join]:
        """Build the joins from the row at `start` to the ends of `paths`. A NULL forward reference keeps its row."""
        prefixes = dict.fromkeys(path[:length] for path in paths for length in range(len(start) + 1, len(path) + 1))
        return [
            build.join(
                self.get_outline(path).profile.table.relation,
                self.get_alias(path),
                self._build_join_condition(path),
                None if path[-1].is_inverse else "LEFT",
            )
            for path in prefixes
        ]

    def _build_join_condition(self, path: Path) -> SqlExpr:
        referrer, referent = (path, path[:-1]) if path[-1].is_inverse else (path[:-1], path)
        condition = self.get_foreign_key(path[-1]).build_join_condition(
            self.get_outline(referrer).profile, self.get_outline(referent).profile, self.get_alias(referent)
        )
        return build.rewrite_tree(
            condition,
            lambda node: (
                build.column(node.name, self.get_alias(referrer))
                if isinstance(node, exp.Column) and node.table == "t"
                else None
            ),
        )

    def has_excessive_fan_out(self, database: Database, path: Path) -> bool:
        """Return whether the range `path` reaches rows repeatedly, and has over `_MAX_FAN_OUT_ROWS` rows in all."""
        owner = get_owner_path(path)
        if all(step.is_inverse for step in path[len(owner) :]):
            return False
        rows = build.select(
            {"one": build.literal(1)},
            self.get_outline(owner).profile.table.relation,
            self.get_alias(owner),
            joins=self.build_joins([path], owner),
            limit=_MAX_FAN_OUT_ROWS + 1,
        )
        return database.fetch_rows(build.select({"n": build.call("count")}, rows))[0][0] > _MAX_FAN_OUT_ROWS


def get_owner_path(path: Path) -> Path:
    """Return the steps of `path` before its first inverse step. An aggregate over `path` belongs to that row."""
    return path[: next((index for index, step in enumerate(path) if step.is_inverse), len(path))]
