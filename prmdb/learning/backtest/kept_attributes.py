"""The `--keep` attributes, which are known before the outcome and so stay observed on held-out rows."""

from collections.abc import Iterator, Sequence

from prmdb.compiler.column_copies import iter_copy_readers
from prmdb.compiler.query import CompiledQuery
from prmdb.errors import ModelError, QuestionError, format_list, suggest_name
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import FactorTemplate, find_ancestors
from prmdb.model.quoting import format_chain
from prmdb.model.tokens import escape_unprintable
from prmdb.skeleton.rows import ColumnRef, find_symbols
from prmdb_sql.option_names import format_option, quote_option


def resolve_kept_templates(
    query: CompiledQuery, target: QueryTarget, texts: Sequence[str], outcome_columns: set[ColumnRef]
) -> set[FactorTemplate]:
    """Resolve the `--keep` arguments `texts`. Each must be an attribute that does not reveal `target`.

    `Class.*` stands for every attribute of the class that neither reveals `target` nor is computed from it. With no
    `texts`, the model's own list applies.
    """
    if not texts:
        return _resolve_default_templates(query, target, outcome_columns)
    kept = set[FactorTemplate]()
    for text in texts:
        if text.strip().endswith(".*"):
            kept |= _remove_outcomes(query, target, _find_class_templates(query, text.strip()), outcome_columns)
            continue
        template = _find_attribute_template(query, text)
        if template is target.template or _reveals_outcome(template, target, outcome_columns):
            raise QuestionError(
                format_option("keep", text), f"it shows {target.text}, which is to be forecast", "remove it"
            )
        kept.add(template)
    return kept


def _resolve_default_templates(
    query: CompiledQuery, target: QueryTarget, outcome_columns: set[ColumnRef]
) -> set[FactorTemplate]:
    """Resolve the model's `backtest: {keep: …}`. It serves every target, so what reveals this one is left out."""
    kept = set[FactorTemplate]()
    for text, location in query.skeleton.model.backtest_keep:
        try:
            kept |= (
                _find_class_templates(query, text) if text.endswith(".*") else {_find_attribute_template(query, text)}
            )
        except QuestionError as error:
            raise ModelError(location, error.problem, error.fix) from None
    return _remove_outcomes(query, target, kept, outcome_columns)


def _find_attribute_template(query: CompiledQuery, text: str) -> FactorTemplate:
    resolved = query.compile_target(text)
    if not (resolved.model_class and resolved.template.is_attribute):
        raise QuestionError(
            format_option("keep", text), "it is not an attribute of a class", "write it as in Game.weather"
        )
    return resolved.template


def _find_class_templates(query: CompiledQuery, text: str) -> set[FactorTemplate]:
    class_name, classes = text.removesuffix(".*").strip('"'), query.skeleton.classes
    if (model_class := classes.get(class_name.lower())) is None:
        fix = suggest_name(class_name, [candidate.name for candidate in classes.values()])
        raise QuestionError(format_option("keep", text), f"there is no class {class_name}", fix)
    return {
        template
        for (owner, _), template in query.compiled_model.attributes.items()
        if owner in model_class.get_ancestors() or model_class in owner.get_ancestors()
    }


def _remove_outcomes(
    query: CompiledQuery, target: QueryTarget, templates: set[FactorTemplate], outcome_columns: set[ColumnRef]
) -> set[FactorTemplate]:
    """Return those of `templates` that neither reveal `target` nor are computed from it."""
    attributes = query.compiled_model.attributes
    value_parents = {
        template: template.get_parent_templates()
        for template in (*attributes.values(), *query.binder.shared_templates.values())
        if not template.cpd.is_random
    }
    return {
        template
        for template in templates
        if not any(
            source is target.template or _reveals_outcome(source, target, outcome_columns)
            for source in find_ancestors(value_parents, [template])
        )
    }


def check_copies_kept(query: CompiledQuery, target: QueryTarget, kept: set[FactorTemplate]) -> None:
    """Raise `RefusedError` if the regression of `target` reads a copy of an attribute that the folds hide."""
    for template in query.compiled_model.attributes.values():
        for reader in () if template in kept or template is target.template else iter_copy_readers(template):
            if reader.matches_template(target.template):
                fix = (
                    f"add {format_option('keep', str(template))} if it is known beforehand, or else remove "
                    f"{reader.copy_name} from the regression"
                )
                raise reader.build_error(format_option("target", target.text), fix)


def format_default_notes(target: QueryTarget, kept: set[FactorTemplate]) -> Iterator[str]:
    """Yield a note that lists the observed attributes of the held-out rows that the model's default has `kept`."""
    templates = (template for template in kept if template.relation is target.template.relation)
    if names := sorted(escape_unprintable(str(template)) for template in templates if template.observed_value):
        yield (
            f"Kept on held-out rows, by the model's `backtest`: {format_list(names)}. If one is known only after "
            f"the outcome, name the others with {quote_option('keep')}."
        )


def format_hidden_parent_notes(
    query: CompiledQuery, target: QueryTarget, kept: set[FactorTemplate], outcome_columns: set[ColumnRef]
) -> Iterator[str]:
    """Yield a note that lists the observed same-row ancestors of `target` that are hidden with it, if there are any.

    Without them, a single-table model forecasts no better than the baseline.
    """
    templates = query.compiled_model.attributes.values()
    parents = {
        template: [parent.template for parent in template.parent_filters if not parent.chain]
        for template in templates
        if template not in kept
    }
    names = [
        escape_unprintable(format_chain([template.relation.name, template.name]))
        for template in find_ancestors(parents, [target.template])
        if template.is_attribute and template.observed_value and template not in {*kept, target.template}
        if not _reveals_outcome(template, target, outcome_columns)
    ]
    if names:
        yield (
            f"Also hidden on held-out rows: {format_list(names)}. "
            f"Name with {quote_option('keep')} each that is known beforehand."
        )


def _reveals_outcome(template: FactorTemplate, target: QueryTarget, outcome_columns: set[ColumnRef]) -> bool:
    columns = find_symbols(template.observed_value, ColumnRef) if template.observed_value else ()
    return template.relation is target.template.relation and not outcome_columns.isdisjoint(columns)
