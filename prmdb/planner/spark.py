"""The constraints of tables in Spark, which are never sampled: their errors, and batched data checks."""

from contextlib import suppress

from prmdb.engines.base import Unsupported
from prmdb.engines.hierarchical.executor import ZeroEvidence
from prmdb.errors import ErrorCollector, ImpossibleEvidenceError, RefusedError, StatementError
from prmdb.ir.graph import TemplateGraph, generate_structure_checks, generate_value_checks
from prmdb.skeleton.checks import build_key_checks, run_checks
from prmdb.skeleton.rows import get_structural_key, select_from
from prmdb_sql.option_names import quote_option
from prmdb_sql.spark.batched_checks import has_violations
from prmdb_sql.spark.database import SparkDatabase
from prmdb_sql.types import is_integer


def _format_export_fix() -> str:
    return f"write the tables, or a part of them, as Parquet files and give {quote_option('db')} their directory"


def build_spark_option_error(option: str) -> RefusedError:
    """Build the error for an `option` that excludes every plan that runs on Spark."""
    problem = "on Spark, only exact inference runs"
    return RefusedError("the plan", problem, f"leave out {option}; or {_format_export_fix()}")


def build_spark_plan_error(reason: str) -> RefusedError:
    """Build the error for a model that has no exact plan."""
    problem = f"on Spark, a model must have an exact plan, and this one has none: {reason}"
    return RefusedError("the plan", problem, _format_export_fix())


def build_spark_run_error(graph: TemplateGraph, error: Unsupported) -> ImpossibleEvidenceError | RefusedError:
    """Build the error for a failed hierarchical plan, whose responsible rows only ground inference could name."""
    location = graph.skeleton.model.path.name
    if isinstance(error, ZeroEvidence):
        fix = (
            f"check {quote_option('given')} and the observations; "
            f"to have the rows in conflict named, {_format_export_fix()}"
        )
        return ImpossibleEvidenceError(location, str(error), fix)
    return RefusedError(location, str(error), f"to have the rows named, {_format_export_fix()}")


def check_spark_data(graph: TemplateGraph) -> None:
    """Run the data checks.

    One combined statement detects whether any fails, and only then are they run individually.
    """
    database = graph.skeleton.database
    assert isinstance(database, SparkDatabase)
    structure_check_list, value_check_list = list(generate_structure_checks(graph)), list(generate_value_checks(graph))
    integer_key_selects = {
        get_structural_key(check.query): select_from(relation, {"key": relation.build_key_columns()[0]})
        for relation in graph.get_relations()
        for check in build_key_checks(relation)
        if len(relation.key) == 1 and is_integer(relation.columns[relation.key[0]])
    }
    queries = {get_structural_key(check.query): check.query for check in (*structure_check_list, *value_check_list)}
    key_selects = [query for structural_key, query in integer_key_selects.items() if queries.pop(structural_key, None)]
    with suppress(StatementError):
        if not has_violations(database, key_selects, list(queries.values())):
            return
    errors = ErrorCollector()
    for checks in (structure_check_list, value_check_list):
        with errors.collect_errors():
            run_checks(database, checks)
    errors.raise_if_any()
