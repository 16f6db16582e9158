"""Parsing PostgreSQL addresses (URLs and `key=value` strings), which are never displayed or stored with a password."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from prmdb_sql.errors import DatabaseError
from prmdb_sql.option_names import format_option

EXAMPLE_URL = "postgresql://USER@HOST:PORT/DATABASE"

_SCHEME = re.compile(r"\s*postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:\[\]?#]*))(?::(\d*))?")
_SECRET_OPTIONS = ("password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key")
_OPTIONS = """
    application_name channel_binding client_encoding connect_timeout dbname fallback_application_name gssdelegation
    gssencmode gsslib host hostaddr keepalives keepalives_count keepalives_idle keepalives_interval krbsrvname
    load_balance_hosts options passfile port require_auth requirepeer service ssl_max_protocol_version
    ssl_min_protocol_version sslcert sslcertmode sslcompression sslcrl sslcrldir sslkey sslmode sslnegotiation
    sslrootcert sslsni target_session_attrs tcp_user_timeout user
    max_protocol_version min_protocol_version oauth_client_id oauth_issuer oauth_scope replication requiressl
"""
_KEYWORDS = frozenset((*_OPTIONS.split(), *_SECRET_OPTIONS))
# libpq's syntax: a value is in single quotes or ends at a space, and a backslash escapes the next character.
_KEYWORD_VALUE = re.compile(r"\s*(\w+)\s*=\s*+(?:'((?:\\.|[^'\\])*)'|(?!')((?:\\.|[^\s\\])*+))\s*", re.DOTALL)


class PostgresAddress(NamedTuple):
    """A parsed connection URL. `description` is the URL without secrets, and `keywords` are libpq's connection
    parameters.
    """

    description: str
    keywords: dict[str, str]

    def __repr__(self) -> str:
        return self.description


def is_postgres_address(db: object, base_directory: Path = Path()) -> bool:
    """Return whether `db` is a URL or a `key=value` string. A path like `user=7/a.csv` in `base_directory` is not."""
    if not isinstance(db, str):
        return False
    if _SCHEME.match(db):
        return True
    keyword = db.partition("=")[0].strip()
    return "=" in db and keyword in _KEYWORDS and not os.path.exists(base_directory / db.partition("/")[0])  # noqa: PTH110


def strip_password(text: str) -> str:
    """Return the address `text` as a URL without secrets, safe to print or store. It identifies the same database."""
    return parse_address(text).description


def parse_address(text: str) -> PostgresAddress:
    """Parse a URL or a `key=value` string. The latter is described by its equivalent URL."""
    if _SCHEME.match(text):
        return parse_url(text)
    options, position = [], 0
    while position < len(text):
        if not (pair := _KEYWORD_VALUE.match(text, position)) or pair[1] not in _KEYWORDS:
            fix = "write it like host=HOST dbname=DATABASE, with single quotes around a value that has spaces"
            raise DatabaseError(format_option("db"), f"there is no valid libpq keyword=value at offset {position}", fix)
        value = re.sub(r"\\(.)", r"\1", pair[2] or pair[3] or "", flags=re.DOTALL)
        options.append(f"{pair[1]}={quote(value, safe='/,', errors='surrogateescape')}")
        position = pair.end()
    return parse_url(f"postgresql:///?{'&'.join(options)}")


def parse_url(url: str) -> PostgresAddress:
    """Parse a connection URL. It is not passed to libpq, whose parse errors quote the invalid part, possibly a
    password.
    """
    location, *query = re.split(r"\?(?=\w+=|$)", _SCHEME.sub("", url.strip(), count=1), maxsplit=1)
    credentials, _, host_and_path = location.rpartition("@")
    user, _, password = credentials.partition(":")
    hosts, slash, database_name = host_and_path.partition("/")
    host_matches = [host_match for host in hosts.split(",") if (host_match := _HOST.fullmatch(host))]
    if (
        len(host_matches) != hosts.count(",") + 1
        or re.search("[/?]", user)
        or re.search("[?#]", database_name)
        or "%00" in url
    ):
        raise _make_url_error("the address cannot be read")
    keywords = {"user": user, "password": password, "dbname": database_name}
    keywords["host"] = ",".join(host_match[1] or host_match[2] for host_match in host_matches)
    keywords["port"] = ",".join(host_match[3] or "" for host_match in host_matches)
    public_options = []
    for option in filter(None, "".join(query).split("&")):
        # libpq accepts JDBC's spelling of this option.
        key, _, value = ("sslmode=require" if option == "ssl=true" else option).partition("=")
        # With no / before it, the ? may be part of a password that ends at this @.
        is_ambiguous = "@" in value and not slash and ":" in hosts and key not in ("user", *_SECRET_OPTIONS)
        if (key := unquote(key)) not in _KEYWORDS or is_ambiguous:
            raise _make_url_error("an option after the ? in the address is not one of PostgreSQL's")
        keywords[key] = value
        public_options += [] if key in _SECRET_OPTIONS else [option]
    description = f"postgresql://{user and f'{user}@'}{hosts}{slash}{database_name}"
    description += f"?{'&'.join(public_options)}" if public_options else ""
    return PostgresAddress(description, {key: unquote(value) for key, value in keywords.items() if value})


def _make_url_error(problem: str) -> DatabaseError:
    fix = f"write it as {EXAMPLE_URL}?sslmode=require, with a password in PGPASSWORD or ~/.pgpass, or percent-encoded"
    return DatabaseError(format_option("db"), problem, fix)
