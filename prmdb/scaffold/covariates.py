"""Covariates of a model template: the user's extra columns, each with a learned effect on the outcome."""

from collections.abc import Iterator
from typing import NamedTuple

from sqlglot import exp

from prmdb.errors import QuestionError
from prmdb.model.quoting import quote_name
from prmdb.scaffold.name_heuristics import split_words
from prmdb.scaffold.profiles import fetch_aggregates
from prmdb.scaffold.role_matching import find_column_list, parse_expression_list, profile_expression
from prmdb.scaffold.table_matching import COVARIATES_ROLE, TableMatch
from prmdb.scaffold.templates import ModelTemplate, format_parameter
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import format_example, format_option

_NAME_SUFFIXES = ("", "_effect", "_spread", "_level", "level")
_INITIAL_LEVEL_SPREAD = 0.2
_LEVEL_CLASS = """
{class_name}:
  sql: SELECT DISTINCT "{name}" AS id FROM {input_class} WHERE "{name}" IS NOT NULL
  attributes:
    effect:
      p: {{normal: 0, sd: {name}_spread}}
"""


class Covariate(NamedTuple):
    """An input column `name`, which `expression` computes from the table's row. `mean` is None for a text."""

    name: str
    description: str
    expression: SqlExpr
    mean: float | None


def parse_covariates(match: TableMatch, template: ModelTemplate, text: str) -> Iterator[Covariate]:
    """Yield the covariates that `text` lists, as column names or as SQL expressions with optional aliases."""
    database, profile = match.assignment.database, match.profile
    location = format_option("column", COVARIATES_ROLE)
    items = [build.column(column.name) for column in find_column_list(profile, text)] or parse_expression_list(text)
    if not items:
        fix = f"separate the columns with commas, as in {format_example('column', 'age, sex', key=COVARIATES_ROLE)}"
        raise QuestionError(location, f"{text!r} is not a list of columns or SQL expressions", fix)
    reserved_names = template.get_identifiers()
    for item in items:
        expression = item.unalias()
        description = expression.name if isinstance(expression, exp.Column) else build.render(expression)
        column = profile_expression(database, profile, COVARIATES_ROLE, description, expression)
        name = _make_unique_name(item.alias or (item.find(exp.Column) or item).name, reserved_names)
        reserved_names.update(name + suffix for suffix in _NAME_SUFFIXES)
        expression, mean = column.nullify_markers(expression), None
        is_numeric = column.is_number or column.sql_type == "BOOLEAN"
        if column.distinct_count < 2:
            raise QuestionError(location, f"{description} has fewer than two different values", "leave it out")
        if is_numeric:
            expression = expression if column.is_number else build.cast(expression, "INTEGER")
            average = build.template("avg($x) FILTER (isfinite($x::DOUBLE))", x=expression)
            has_both_signs = build.template("min($x) < 0 AND max($x) > 0", x=expression)
            mean, is_signed = fetch_aggregates(database, profile.table.relation, [average, has_both_signs])
            if match.layout.covariate_sign and not is_signed:
                problem = f"{description} never changes sign, so taken from the winner's side it reveals the result"
                fix = "write the winner's value less the loser's, as in winner_age - loser_age"
                raise QuestionError(location, problem, fix)
        elif not column.is_text or match.layout.covariate_sign:
            expected = "a number that favours the winner" if match.layout.covariate_sign else "a number or a text"
            raise QuestionError(
                location, f"{description} is of type {column.sql_type}, expected {expected}", "convert it with SQL"
            )
        yield Covariate(name, description, expression, 0.0 if match.layout.covariate_sign else mean)


def add_covariate(template: ModelTemplate, covariate: Covariate) -> ModelTemplate:
    """Add to `template` a coefficient for a numeric `covariate`, or a pooled effect for each level of a text."""
    name, quoted_name = covariate.name, quote_name(covariate.name)
    if covariate.mean is None:
        class_name = f"{name.capitalize()}Level"
        level_class = _LEVEL_CLASS.format(class_name=class_name, name=name, input_class=template.get_class_names()[0])
        reference = f"{name}_level: {{to: {class_name}, via: '{name}', fill: none}}"
        template = template.append_member(f"classes.{template.get_outcome_class()}.references", reference)
        template = template.append_member("classes", level_class)
        parameter = format_parameter(f"{name}_spread", _INITIAL_LEVEL_SPREAD, f"the sd of the effects of {name}")
        term = f"coalesce({name}_level.effect, 0)"
    else:
        parameter = format_parameter(f"{name}_effect", 0, f"of one more unit of {name}; NULL counts as the mean")
        # A game has no intercept at a neutral venue, so 0 must keep meaning that neither side is favoured.
        offset = f"{'-' if covariate.mean >= 0 else '+'} {abs(covariate.mean):.6g}"
        value = f"{quoted_name}, {covariate.mean:.6g}" if template.is_game else f"{quoted_name} {offset}, 0"
        term = f"{name}_effect * coalesce({value})"
    predictor = f"{template.predictor} + {term}"
    return (
        template.append_member("parameters", parameter)
        .replace_text(template.predictor, predictor)
        ._replace(predictor=predictor)
    )


def _make_unique_name(text: str, reserved_names: set[str]) -> str:
    """Return an identifier for `text` that collides with none of `reserved_names`, nor do the names derived from it."""
    name = "_".join(split_words(text))
    name = name if name.isidentifier() else "covariate"
    candidates = (f"{name}{index if index > 1 else ''}" for index in range(1, len(reserved_names) + 2))
    return next(name for name in candidates if reserved_names.isdisjoint(name + suffix for suffix in _NAME_SUFFIXES))
