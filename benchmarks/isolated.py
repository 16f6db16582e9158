"""Calls a function in an environment of its own, for peers whose dependencies conflict with the project's.

uv creates and caches the environment. The function's module must import only what `REQUIREMENTS` installs there.
"""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

PYTHON_VERSION = "3.14"
REQUIREMENTS = {
    "pgmax": ("pgmax==0.6.1", "duckdb", "pandas"),
    "penaltyblog": ("penaltyblog",),
    "kickscore": ("kickscore", "pandas", "scipy"),
    "numpyro": ("numpyro", "duckdb", "pandas"),
}
_REPOSITORY_DIRECTORY = Path(__file__).parents[1]


def install_peer(peer: str) -> None:
    """Create the environment of `peer`, so that no timeout or measurement includes its download."""
    _run_python(peer, "-c", "pass")


def call_isolated[Result](peer: str, function: Callable[..., Result], *arguments: object) -> Result:
    """Return `function(*arguments)`, computed in the environment of `peer`. Arguments and result are pickled."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "call.pickle")
        path.write_bytes(pickle.dumps((function, arguments)))
        _run_python(peer, "-m", __name__, str(path))
        return pickle.loads(path.read_bytes())


def _run_python(peer: str, *arguments: str) -> None:
    requirements = [f"--with={requirement}" for requirement in REQUIREMENTS[peer]]
    uv_run = [sys.executable, "-m", "uv", "run", "--quiet", "--isolated", "--no-project", f"--python={PYTHON_VERSION}"]
    command = [*uv_run, *requirements, "python", *arguments]
    subprocess.run(command, cwd=_REPOSITORY_DIRECTORY, stdout=sys.stderr, check=True)


if __name__ == "__main__":
    call_path = Path(sys.argv[1])
    isolated_function, isolated_arguments = pickle.loads(call_path.read_bytes())
    call_path.write_bytes(pickle.dumps(isolated_function(*isolated_arguments)))
