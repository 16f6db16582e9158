"""Converts arguments that need no parsing without Pydantic, whose import would be a sixth of a small query's time.

Typer imports Pydantic to convert any parameter, even a string or an absent one. It has no public hook for this, so
pyproject.toml pins its minor version.
"""

from pathlib import Path
from typing import Any

from typer import Context
from typer._coercion import RuntimeParam, build_runtime_param
from typer.core import TyperGroup


class _DirectCoercion(RuntimeParam):
    """Handles defaults, strings, paths and valid choices. Numbers and invalid values go to Typer's own coercion."""

    def _coerce_value(self, value: Any, param: Any, ctx: Any) -> Any:
        descriptor = param.type_descriptor
        if value == param.default or self.annotation is str or value in (descriptor.choices or ()):
            return value
        if self.annotation == tuple[str, ...]:
            return tuple(value)
        if self.annotation is Path and not self.parameter_info.readable:
            return Path(value)
        return build_runtime_param(descriptor).coerce(value, param, ctx)


def enable_direct_coercion(group: TyperGroup) -> TyperGroup:
    """Install `_DirectCoercion` on every parameter of `group` and of its commands, and return `group`."""
    # `get_params` includes `--help`, whose names it reads from a context.
    context = Context(group, **group.context_settings)
    commands = [group, *group.commands.values()]
    parameters: list[Any] = [parameter for command in commands for parameter in command.get_params(context)]
    for parameter in parameters:
        descriptor = parameter.type_descriptor
        parameter._runtime_param = _DirectCoercion(descriptor.parameter_info, descriptor.annotation)
    return group
