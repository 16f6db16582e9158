"""The base exception and the database errors. They are in the lowest package so that the SQL layer can raise them."""

import re

# A URL passed where a file or an expression is expected would be quoted in the message, possibly truncated.
# A Path turns its `://` into `:/`.
_PASSWORD_PATTERN = re.compile(
    r"(postgres[\w+]{0,16}:/{1,2}[^\s:/]{0,256}:)\S{1,4096}(?=[@…])|([?&](?:(?:ssl)?password|oauth_client_secret|scram_\w+_key)=)[^\s&]+"
    r"|(\b(?:(?:ssl)?password|oauth_client_secret|scram_\w+_key)=)(?:'(?:\\.|[^'\\])*'?|\S+)",
    re.I,
)


def mask_passwords(text: str) -> str:
    """Return `text` with the password of every PostgreSQL address in it replaced by `***`."""
    return _PASSWORD_PATTERN.sub(r"\1\2\3***", text)


class PrmdbError(Exception):
    """Base class of the errors that a user can correct.

    Attributes:
        place: The location of the error, such as a file position, a table or an option.
        problem: What is wrong.
        fix: The suggested correction, or an empty string.
        is_text_mismatch: Whether text was found where another type is required.
    """

    is_text_mismatch = False

    def __init__(self, place: str, problem: str, fix: str = "") -> None:
        place, problem, fix = (mask_passwords(str(text)) for text in (place, problem, fix))
        super().__init__(place, problem, fix)
        self.place = place
        self.problem = problem
        self.fix = fix

    def __str__(self) -> str:
        message = f"{self.place}: {self.problem}" if self.place else self.problem
        return f"{message}\n  fix: {self.fix}" if self.fix else message


class DatabaseError(PrmdbError):
    """The database could not be opened, or rejected a statement."""


class SqliteFileError(DatabaseError):
    """A file that had to be a DuckDB database is a SQLite database."""


class UnknownFormatError(DatabaseError):
    """A file that had to be a DuckDB database is neither that nor a SQLite database."""


class OutOfMemoryError(DatabaseError):
    """DuckDB exceeded its memory limit."""


class LockedFileError(DatabaseError):
    """A DuckDB file is locked by another connection."""


class StatementError(DatabaseError):
    """A statement failed because of its names, types or values, which points to an error in the user's expression.

    Attributes:
        is_correlation_unsupported: Whether a correlated subquery uses a feature that the database does not allow there.
        unknown_column: The name of the column that could not be resolved, if any.
    """

    is_correlation_unsupported = False
    unknown_column: str | None = None
