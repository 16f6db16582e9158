"""The choice between factor templates and tabled evaluation, for a query about instances from `--new`.

It precedes the choice of an engine, since a recursion that needs tabling has no finite set of templates.
"""

from collections.abc import Callable, Sequence

from sqlglot import exp

from prmdb.compiler.context import Analyzer
from prmdb.compiler.model import CompiledModel
from prmdb.compiler.open_world.generic_instances import ExpansionLimitError
from prmdb.engines.base import Unsupported
from prmdb.engines.settings import EngineSettings
from prmdb.errors import ToleranceError
from prmdb.model.limits import MAX_RECURSIVE_STATES
from prmdb.model.spec import ParsedExpression
from prmdb.options import QueryModifiers
from prmdb.planner.planner import find_option_against_tabling, is_exact_required
from prmdb_sql.option_names import quote_option
lazy from prmdb.engines.tabling.query import TabledQuery, solve_tabled

# A recursive factor discovers one state of a counter in each pass, which compiles the class again.
_MAX_COUNTER_STATES = 32


def _get_max_states(bound_value: ParsedExpression) -> int:
    """Return the most states of an attribute, bound to `bound_value`, for which a recursive factor is preferred."""
    is_counter = isinstance(bound_value.tree, exp.Add | exp.Sub) and bound_value.tree.expression.is_number
    return _MAX_COUNTER_STATES if is_counter else MAX_RECURSIVE_STATES


def _prefers_tabling(analyzer: Analyzer) -> bool:
    """Return whether a recursion has a growing binding, or binds an attribute of many states, such as a step count.

    A recursive factor would have a row for each of those states, and each row would read every other.
    """
    return bool(analyzer.get_growing_definitions()) or any(
        len(attribute.states or ()) > _get_max_states(definition.bind[name])
        for definition in analyzer.unbounded_definitions
        for model_class in definition.target.get_ancestors()
        for name, attribute in model_class.spec.attributes.items()
        if name in definition.bind
    )


def choose_templates_or_tabling[T](
    compiled_model: CompiledModel,
    expressions: Sequence[str],
    modifiers: QueryModifiers,
    settings: EngineSettings,
    use_templates: Callable[[], T],
) -> T | TabledQuery:
    """Return the result of `use_templates`, or else the tabled `expressions`. Tabling is first if the model needs it.

    Tabling is lazy, so only the evaluation itself shows whether it supports a query.

    Raises:
        ExpansionLimitError: The templates would be too many, and tabling does not support the query.
    """
    if not (expressions and compiled_model.compiler.instances.named_instances):
        return use_templates()
    option = find_option_against_tabling(settings, compiled_model.skeleton.model)

    def try_tabling() -> TabledQuery | Unsupported | ToleranceError:
        if option:
            return Unsupported(f"{quote_option(option)} excludes it")
        try:
            return solve_tabled(compiled_model, expressions, modifiers, settings, is_exact_required(settings))
        except (Unsupported, ToleranceError) as error:
            # The traceback would keep the chart alive.
            return error.with_traceback(None)

    outcome = try_tabling() if _prefers_tabling(compiled_model.compiler.analyzer) else None
    if outcome is not None and not isinstance(outcome, Exception):
        return outcome
    try:
        return use_templates()
    except ExpansionLimitError as error:
        refusal = error.with_traceback(None)
    outcome = outcome or try_tabling()
    if isinstance(outcome, ToleranceError):
        raise outcome
    if isinstance(outcome, Unsupported):
        problem = f"{refusal.problem}; and tabling does not apply, as {outcome}"
        raise ExpansionLimitError(
            refusal.place, problem, f"leave out {quote_option(option)}" if option else refusal.fix
        )
    return outcome
