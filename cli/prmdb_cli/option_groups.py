"""Option groups: several command-line parameters that a command receives as one object.

Typer reads one command-line parameter from each function parameter. `expand_option_groups` adds a level of nesting, so
that parameters which many commands share are declared once.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple


class OptionGroup(NamedTuple):
    """`Annotated` metadata that replaces a command's parameter with the parameters of `build`.

    Attributes:
        build: Declares the group's command-line parameters, and returns the value that the command receives.
        open_scope: Given that value, returns a context manager that stays open until the command returns.
    """

    build: Callable[..., Any]
    open_scope: Callable[[Any], AbstractContextManager[Any]] | None = None


def _find_group(parameter: inspect.Parameter) -> OptionGroup | None:
    metadata = getattr(parameter.annotation, "__metadata__", ())
    return next((item for item in metadata if isinstance(item, OptionGroup)), None)


def expand_option_groups(command: Callable[..., None], **flags: object) -> Callable[..., None]:
    """Return a function for Typer that has the members of each `OptionGroup` of `command` as its own parameters.

    Args:
        command: The function that runs the command.
        flags: The annotations, by name, of further boolean options that act only through their callbacks.
    """
    parameters: dict[str, inspect.Parameter] = {}
    groups: dict[str, tuple[OptionGroup, list[str]]] = {}
    command_parameters = inspect.signature(command).parameters
    for name, parameter in command_parameters.items():
        if group := _find_group(parameter):
            members = inspect.signature(group.build).parameters
            groups[name] = group, list(members)
            parameters.update(members)
        else:
            parameters[name] = parameter
    for name, annotation in flags.items():
        parameters[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=False, annotation=annotation)

    def call_command(**values: Any) -> None:
        with ExitStack() as stack:
            for name, (group, member_names) in groups.items():
                values[name] = group.build(**{member: values[member] for member in member_names})
                if group.open_scope:
                    stack.enter_context(group.open_scope(values[name]))
            command(**{name: values[name] for name in command_parameters})

    # Only keyword-only parameters may mix required and optional ones in any order.
    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters.values()])
    call_command.__dict__["__signature__"] = signature
    call_command.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    call_command.__doc__ = command.__doc__
    return call_command
