"""Entry point of `iconize`: computes the CPTs of a class's outputs and writes the rewritten model file."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from prmdb.compiler.model import CompiledModel
from prmdb.errors import ModelError, QuestionError, SeveralErrors, format_list, suggest_name
from prmdb.iconize.boundary import ClassBoundary
from prmdb.iconize.declarations import AttributeDeclaration, build_declarations
from prmdb.iconize.dependencies import DependencyAnalyzer
from prmdb.iconize.joints import CPT_SIZE_FIX
from prmdb.iconize.model_rewriter import ClassRewriter
from prmdb.iconize.partition import MemberPartition
from prmdb.iconize.tables import compute_output_cpts
from prmdb.model import spec
from prmdb.model.fitted_tables import relocate_tables
from prmdb.model.loader import parse_model
from prmdb.model.spec import iter_expressions
from prmdb.model.yaml_loader import read_model_text
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.output.model_files import open_derived_model_file, rebase_database_location
from prmdb.output.result import Result
from prmdb.session import Project, compile_query
from prmdb.skeleton.classes import ReferenceSlot
from prmdb_sql.option_names import quote_option


def iconize_class(
    project: Project, class_name: str, options: InferenceOptions, output_path: Path, overwrite: bool = False
) -> Result:
    """Write a copy of the model to `output_path`, with the private members of `class_name` marginalized out.

    Returns:
        One row per generated CPT, with its parents and its number of cases.
    """
    model, output_path = project.model, output_path.expanduser()
    if class_name.lower() not in model.classes:
        fix = suggest_name(class_name, [class_spec.name for class_spec in model.classes.values()])
        raise QuestionError(f"iconize {class_name}", f"there is no class {class_name}", fix)
    model_file = open_derived_model_file("iconize", project, output_path, CPT_SIZE_FIX, overwrite)
    with project.connect_source(options) as source:
        compiled_model = compile_query(source, model, QueryModifiers()).compiled_model
        partition = MemberPartition(
            DependencyAnalyzer(compiled_model), compiled_model.skeleton.classes[class_name.lower()]
        )
        partition.check_iconizable()
        rewriter = ClassRewriter(model, class_name, [*partition.eliminated, *partition.output_names])
        options.progress(f"solving {partition.model_class.name}", 0.0)
        boundary = ClassBoundary(partition)
        declarations_by_output = build_declarations(boundary, list(compute_output_cpts(boundary)))
        replacements = {name: list[AttributeDeclaration]() for name in partition.eliminated} | declarations_by_output
        database_location = rebase_database_location(project, rewriter.database_text, output_path)
        text = rewriter.rewrite_members(replacements, database_location)
        text, tables = relocate_tables(model._replace(text=text), project.table_content, output_path)
        model_file.write_model(text, partial(_check_compiles, boundary, tables), tables)
    cpt_declarations = [
        declaration
        for output_declarations in declarations_by_output.values()
        for declaration in output_declarations
        if declaration.cases
    ]
    columns: dict[str, Any] = {
        "attribute": [f"{partition.model_class.name}.{declaration.name}" for declaration in cpt_declarations],
        "given": [", ".join(declaration.parents) for declaration in cpt_declarations],
        "cases": [len(declaration.cases) for declaration in cpt_declarations],
    }
    return Result(columns, (*_iter_notes(model, partition), f"Wrote {output_path}."))


def _check_compiles(boundary: ClassBoundary, table_content: bytes, temporary_path: Path) -> None:
    """Check that the rewritten model compiles: a part may have had access to a member that its owner cannot read."""
    try:
        model = parse_model(read_model_text(temporary_path), temporary_path, table_content)
        CompiledModel(model, boundary.compiler.skeleton.source)
    except (ModelError, SeveralErrors) as error:
        fix = "remove `private` from the part that this concerns, to keep it"
        raise boundary.build_error(f"the new file would be invalid ({error})", fix) from None


def _iter_notes(model: spec.ModelSpec, partition: MemberPartition) -> Iterator[str]:
    class_spec = partition.model_class.spec
    if not partition.eliminated:
        yield (
            f"{class_spec.name} is unchanged: it declares no private parts. Mark those to sum out with `private: true`."
        )
        return
    yield (
        f"Summed out of {class_spec.name}: "
        f"{format_list((member.name for member in partition.eliminated.values()), 30)}."
    )
    if kept := [
        reference.name for name, reference in class_spec.references.items() if name not in partition.eliminated
    ]:
        yield f"Kept, as they are public, or may lead to rows or to an owner: {format_list(kept, 30)}."
    for slot in partition.eliminated.values():
        if isinstance(slot, ReferenceSlot) and (inverse := slot.definitions[-1].inverse_slot):
            part_name = slot.definitions[-1].target.name
            yield (
                f"A {part_name} from {quote_option('new')} is no longer the {slot.name} of its own {inverse.name}, and "
                f"has no effect on it."
            )
    folded = tuple(partition.iter_folded_declarations())
    chains = (chain for expression in iter_expressions(folded) for chain in expression.chains.values())
    names = {chain[0].name.lower() for chain in chains if not chain[1:]}
    cases = (case for member in folded if isinstance(member, spec.AttributeSpec) for case in member.cases)
    inlined_sources = [f"the parameter {name}" for name in model.parameters if name in names]
    inlined_sources += [
        f"the table {case.distribution.table}" for case in cases if isinstance(case.distribution, spec.StoredCptSpec)
    ]
    if inlined_sources:
        yield (
            f"The numbers are now fixed: iconize again after a change to "
            f"{format_list(dict.fromkeys(inlined_sources), 30)}."
        )
