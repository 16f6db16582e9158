"""A private PostgreSQL server in a temporary directory, listening only on a Unix socket there."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

# The superuser needs no password, and every other role does.
_HBA_CONFIG = "local all postgres trust\nlocal all all scram-sha-256\n"


class PostgresServer(NamedTuple):
    bin_directory: Path
    socket_directory: Path

    def get_url(self, database: str = "postgres", login: str = "postgres") -> str:
        return f"postgresql://{login}@/{database}?host={self.socket_directory}&port=5432"


def find_bin_directory() -> Path | None:
    """Return the directory of the server's executables, which Debian does not put on the PATH, or None."""
    candidates = [*map(Path, filter(None, [shutil.which("initdb")])), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    return candidates[0].resolve().parent if candidates else None


@contextmanager
def run_server(*settings: str) -> Iterator[PostgresServer]:
    """Run a server for the duration of the block. `settings` are extra lines for postgresql.conf."""
    if (bin_directory := find_bin_directory()) is None:
        raise RuntimeError("PostgreSQL's server is not installed")
    # The server refuses to run as root.
    user = "postgres" if os.geteuid() == 0 else None
    # A socket's path must be short, and that user must reach it.
    with tempfile.TemporaryDirectory(prefix="prmdb-pg-", dir="/tmp") as directory:
        data_directory = Path(directory, "data")

        def run_program(program: str, *arguments: str) -> None:
            command = [bin_directory / program, "-D", data_directory, *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        if user:
            shutil.chown(directory, user)
        run_program("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        (data_directory / "pg_hba.conf").write_text(_HBA_CONFIG)
        with (data_directory / "postgresql.conf").open("a") as file:
            lines = ["listen_addresses = ''", f"unix_socket_directories = '{directory}'", "port = 5432", *settings]
            file.writelines(f"{line}\n" for line in lines)
        try:
            run_program("pg_ctl", "-l", f"{directory}/log", "-w", "start")
            yield PostgresServer(bin_directory, Path(directory))
        finally:
            if (data_directory / "postmaster.pid").exists():
                run_program("pg_ctl", "-m", "immediate", "-w", "stop")
