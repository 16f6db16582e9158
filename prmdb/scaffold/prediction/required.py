"""The parents that the user requires. Each may be any expression, so the model compiler evaluates it."""

from collections.abc import Sequence
from pathlib import Path

from prmdb.arrays import FloatArray
from prmdb.compiler.model import CompiledModel
from prmdb.compiler.resolver import ResolutionContext
from prmdb.errors import QuestionError, translate_sql_errors
from prmdb.model.expressions import parse_expression
from prmdb.model.loader import parse_model
from prmdb.model.quoting import quote_name
from prmdb.scaffold.class_headers import iter_class_header_lines
from prmdb.scaffold.prediction.candidates import Candidate, Form
from prmdb.scaffold.prediction.extraction import RowSample
from prmdb.scaffold.prediction.operands import Expression, TableColumn
from prmdb.scaffold.prediction.paths import SchemaGraph
from prmdb.scaffold.prediction.target import Target, find_columns
from prmdb.skeleton.rows import select_from
from prmdb.source.open_source import Source
from prmdb_sql import build
from prmdb_sql.option_names import format_option
from prmdb_sql.types import is_datetime, is_nested, is_numeric


def evaluate_required(
    source: Source, graph: SchemaGraph, target: Target, sample: RowSample, texts: Sequence[str]
) -> list[tuple[Candidate, FloatArray]]:
    """Return each of the expressions `texts` as a candidate, with its values on `sample`."""
    lines = [
        line
        for outline in graph.outlines.values()
        for line in iter_class_header_lines(outline, graph.outlines, outline.references)
    ]
    model = CompiledModel(parse_model("\n".join(["classes:", *lines]), Path("model.yaml")), source)
    return [_evaluate_expression(model, graph, target, sample, text) for text in texts]


def _evaluate_expression(
    model: CompiledModel, graph: SchemaGraph, target: Target, sample: RowSample, text: str
) -> tuple[Candidate, FloatArray]:
    location = format_option("require", text)
    if columns := find_columns(text, {target.table: target.outline}):
        text = quote_name(columns[0][1].name)
    parsed = parse_expression(text.strip(), location, QuestionError)
    model_class = model.skeleton.classes[target.outline.name.lower()]
    relation = model_class.relation
    scope = model.binder.create_scope(ResolutionContext(model_class, location, QuestionError), relation, [])
    sql = model.binder.bind_expression(parsed, scope)

    paths, read_columns = [], []
    for chain in parsed.chains.values():
        path, column_name = graph.follow_chain([segment.name for segment in chain])
        if len(path) + bool(column_name) < len(chain):
            problem = f"{chain[0].name} is not a column or a reference of {target.outline.name}"
            raise QuestionError(location, problem, f"write the expression over one row of {target.outline.name}")
        paths.append(path)
        read_columns += [TableColumn(graph.get_outline(path).profile.name, column_name)] if column_name else []
    if TableColumn(target.table, target.column.name) in read_columns:
        raise QuestionError(location, "it reads the target itself", "require an expression over other columns")

    with translate_sql_errors(location, "correct the expression", QuestionError):
        sql_type = model.skeleton.infer_type(relation, sql)
        if is_nested(sql_type):
            raise QuestionError(location, f"it has type {sql_type}", "require a number, a date, a text or a boolean")
        is_reference = parsed.tree.name in parsed.chains and not read_columns
        is_categorical = is_reference or not (is_numeric(sql_type) or is_datetime(sql_type))
        keys = {f"k{index}": key for index, key in enumerate(relation.build_key_columns())}
        rows = select_from(relation, {**keys, "value": build.call("epoch", sql) if is_datetime(sql_type) else sql})
        condition = build.all_of(
            build.equal(build.column(key, "required"), build.column(name, graph.get_alias(())))
            for key, name in zip(keys, target.outline.key or [sample.position_column], strict=True)
        )
        value = build.column("value", "required")
        (values,) = sample.fetch_values([(value, is_categorical)], [build.join(rows, "required", condition, "LEFT")])
    expression = Expression(parsed.text, value, tuple(paths), tuple(read_columns))
    return Candidate(expression, Form.REFERENCE if is_reference else Form.DERIVED, is_categorical), values
