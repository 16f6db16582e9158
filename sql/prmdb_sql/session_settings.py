"""DuckDB's default query semantics on a connection whose owner may have changed them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.database import Database
from prmdb_sql.errors import DatabaseError

# The settings that change the result of a query, with their defaults as `current_setting` prints them.
_DEFAULTS = {
    "default_collation": "",
    "default_null_order": "NULLS_LAST",
    "default_order": "ASCENDING",
    "dialect_compatibility_mode": "NONE",
    "disable_timestamptz_casts": "false",
    "errors_as_json": "false",
    "ieee_floating_point_ops": "true",
    "integer_division": "false",
    "order_by_non_integer_literal": "false",
    "preserve_identifier_case": "preserve_case",
    "preserve_insertion_order": "true",
    "scalar_subquery_error_on_multiple_rows": "true",
}


@contextmanager
def use_default_settings(database: Database) -> Iterator[None]:
    """Override non-default settings for this session only, and restore them on exit."""
    with ExitStack() as stack:
        for name, value in _read_settings(database).items():
            if value == _DEFAULTS[name]:
                continue
            try:
                _set_session_value(database, name, _DEFAULTS[name])
            except DatabaseError as error:
                problem = f"{name} = {value!r} would change the answers, and cannot be overridden: {error.problem}"
                raise DatabaseError(
                    "the connection given", problem, f"use a connection with the default {name}"
                ) from None
            stack.callback(_restore_setting, database, name, value)
        yield


def _read_settings(database: Database) -> dict[str, str]:
    values = {name: build.cast(build.call("current_setting", build.literal(name)), "VARCHAR") for name in _DEFAULTS}
    return dict(zip(_DEFAULTS, database.fetch_rows(build.select(values))[0], strict=True))


def _set_session_value(database: Database, name: str, value: str) -> None:
    database.set_option(f"SESSION {name}", value)


def _restore_setting(database: Database, name: str, value: str) -> None:
    """Restore the setting `name` to `value`. A value that was inherited from the global setting is inherited again."""
    database.execute(exp.Var(this=f"RESET SESSION {name}"))
    if _read_settings(database)[name] != value:
        _set_session_value(database, name, value)
