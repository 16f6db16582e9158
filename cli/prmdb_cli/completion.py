"""Shell completion for bash, zsh and fish.

Typer finds the candidates. The scripts are prmdb's own, because Typer's cannot hand a path over to the shell's file
completion. `_PRMDB_COMPLETE=SHELL_source` prints a script, which calls back with `_PRMDB_COMPLETE=SHELL_complete`.
"""

import glob
import os
import re
from pathlib import Path
from typing import Any

from typer._click.shell_completion import CompletionItem, ShellComplete, split_arg_string
from typer.core import TyperGroup

from prmdb_cli.terminal import print_stderr
lazy from prmdb_datasets.demos import DEMOS

COMPLETION_VARIABLE = "_PRMDB_COMPLETE"

_MODEL_SUFFIXES = (".yaml", ".yml")


class _BashCompletion(ShellComplete):
    source_template = """\
_prmdb_completion() {
    local type value
    COMPREPLY=()
    while IFS=, read -r type value; do
        if [[ $type == plain ]]; then COMPREPLY+=("$value"); else compopt -o default; fi
    done < <(env COMP_WORDS="${COMP_WORDS[*]}" COMP_CWORD="$COMP_CWORD" _PRMDB_COMPLETE=bash_complete "$1")
}
complete -o nosort -F _prmdb_completion prmdb"""

    def source_vars(self) -> dict[str, Any]:
        return {}

    def get_completion_args(self) -> tuple[list[str], str]:
        words, index = split_arg_string(os.environ["COMP_WORDS"]), int(os.environ["COMP_CWORD"])
        return words[1:index], words[index] if index < len(words) else ""

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        """Return Typer's candidates, or if it has none, an item that makes the shell complete a path."""
        return super().get_completions(args, incomplete) or [CompletionItem(incomplete, type="file")]

    def format_completion(self, item: CompletionItem) -> str:
        return f"{item.type},{item.value}"


class _ZshCompletion(_BashCompletion):
    source_template = """\
#compdef prmdb
_prmdb_completion() {
    local type value description
    local -a response
    response=("${(@f)$(env COMP_WORDS="${words[*]}" COMP_CWORD=$((CURRENT-1)) _PRMDB_COMPLETE=zsh_complete prmdb)}")
    for type value description in "${response[@]}"; do
        if [[ $type == plain ]]; then compadd -U -V unsorted -- "$value"; else _path_files -f; fi
    done
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then _prmdb_completion "$@"; else compdef _prmdb_completion prmdb; fi"""

    def format_completion(self, item: CompletionItem) -> str:
        return f"{item.type}\n{item.value}\n_"


class _FishCompletion(_BashCompletion):
    source_template = """\
function _prmdb_completion
    for line in (env _PRMDB_COMPLETE=fish_complete COMP_WORDS=(commandline -cp) COMP_CWORD=(commandline -t) prmdb)
        set -l fields (string split --max 1 , -- $line)
        if test $fields[1] = plain
            echo $fields[2]
        else
            __fish_complete_path $fields[2]
        end
    end
end
complete --no-files --command prmdb --arguments "(_prmdb_completion)"
"""

    def get_completion_args(self) -> tuple[list[str], str]:
        """In fish, `COMP_CWORD` is the incomplete word itself, not its index."""
        arguments = split_arg_string(os.environ["COMP_WORDS"])[1:]
        incomplete = "".join(split_arg_string(os.environ["COMP_CWORD"])[:1])
        return arguments[:-1] if incomplete and arguments[-1:] == [incomplete] else arguments, incomplete


_COMPLETION_BY_SHELL = {"bash": _BashCompletion, "zsh": _ZshCompletion, "fish": _FishCompletion}


def run_completion(group: TyperGroup, instruction: str) -> int:
    """Print the script or the candidates that `instruction` requests, and return the exit code."""
    shell, _, action = instruction.partition("_")
    if shell not in _COMPLETION_BY_SHELL or action not in ("source", "complete"):
        print_stderr(
            f"error: {COMPLETION_VARIABLE} must be bash_source, zsh_source or fish_source, got {instruction!r}"
        )
        return 1
    completion = _COMPLETION_BY_SHELL[shell](group, {}, "prmdb", COMPLETION_VARIABLE)
    print(completion.source() if action == "source" else completion.complete())
    return 0


def complete_model_path(incomplete: str) -> list[str]:
    """Return the model files and the directories that begin with `incomplete`.

    Return nothing if no model file matches or a name needs quoting, so that the shell completes the path itself.
    """
    names = sorted(glob.glob(glob.escape(incomplete) + "*"))  # noqa: PTH207 (keeps a leading `./`)
    models = [name for name in names if name.lower().endswith(_MODEL_SUFFIXES) and Path(name).is_file()]
    candidates = [*models, *(name + os.sep for name in names if Path(name).is_dir())]
    return candidates if models and not any(re.search(r"[^\w./-]", name) for name in candidates) else []


def complete_demo_name(incomplete: str) -> list[str]:
    return [name for name in DEMOS if name.startswith(incomplete)]
