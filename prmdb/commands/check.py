"""The `check` command: validation of the model and the data, reporting all errors at once."""

from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.base import Operation
from prmdb.engines.settings import resolve_settings
from prmdb.errors import ErrorCollector
from prmdb.ir.graph import TemplateGraph, count_observations, generate_structure_checks, generate_value_checks
from prmdb.model.spec import ModelSpec
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.output.result import Result
from prmdb.planner.planner import solve_problem
from prmdb.planner.problem import TemplateProblem
from prmdb.session import Project, compile_query
from prmdb.skeleton.checks import build_join_checks, build_key_checks, run_checks
from prmdb.skeleton.classes import Skeleton
from prmdb.skeleton.references import resolve_references
from prmdb.source.open_source import Source


def run_check(project: Project, options: InferenceOptions) -> Result:
    """Validate the model against the data, and count each class's rows, attributes, observed and unknown cells."""
    with project.connect_source(options, allow_spark=True) as source:
        query = _compile_or_report_errors(source, project.model)
        targets_by_class = query.compile_all_targets()
        graph = build_template_graph(
            query,
            [class_target for targets in targets_by_class.values() for class_target in targets],
            use_all_evidence=True,
        )
        if source.is_remote:
            # Data errors are reported even if the model has no hierarchical plan.
            problem = TemplateProblem(graph, resolve_settings(options))
            problem.check_data()
            solve_problem(problem, Operation.EVIDENCE_CHECK)
        else:
            _check_locally(graph, options)
        rows = []
        for model_class, targets in targets_by_class.items():
            attribute_templates = [target.template for target in targets if target.template.is_attribute]
            row_count, observed_count = count_observations(graph.skeleton, model_class, attribute_templates)
            rows.append(
                (
                    model_class.name,
                    row_count,
                    len(attribute_templates),
                    observed_count,
                    row_count * len(attribute_templates) - observed_count,
                )
            )
    column_names = ("class", "rows", "attributes", "observed", "unknown")
    return Result(
        {name: [row[index] for row in rows] for index, name in enumerate(column_names)}, ("The model fits the data.",)
    )


def _compile_or_report_errors(source: Source, model: ModelSpec) -> CompiledQuery:
    """Compile `model`.

    On failure, also check the keys and references, so that an expression error does not hide theirs.
    """
    errors = ErrorCollector()
    with errors.collect_errors():
        return compile_query(source, model, QueryModifiers())
    with errors.collect_errors():
        skeleton = Skeleton(model, source, live=False)
        root_classes = [model_class for model_class in skeleton.classes.values() if not model_class.superclass]
        run_checks(
            source.database,
            (
                integrity_check
                for model_class in root_classes
                for integrity_check in build_key_checks(model_class.relation)
            ),
        )
        resolve_references(skeleton)
        if len(root_classes) == len(skeleton.classes):
            run_checks(
                source.database,
                (integrity_check for join in skeleton.joins for integrity_check in build_join_checks(skeleton, join)),
            )
    raise errors.combine_errors()


def _check_locally(graph: TemplateGraph, options: InferenceOptions) -> None:
    """Run the structure, value and distribution checks in DuckDB, and raise all their errors together."""
    errors = ErrorCollector()
    with errors.collect_errors():
        run_checks(graph.skeleton.database, generate_structure_checks(graph))
    has_valid_structure = not errors.errors
    with errors.collect_errors():
        run_checks(graph.skeleton.database, generate_value_checks(graph))
    if has_valid_structure:
        # If a key or a reference is invalid, an error in a distribution that reads it may be only a consequence.
        with errors.collect_errors():
            graph = graph._replace(fully_observed=frozenset())
            problem = TemplateProblem(graph, resolve_settings(options), is_checked=True, select_rows=False)
            solve_problem(problem, Operation.EVIDENCE_CHECK)
    errors.raise_if_any()
