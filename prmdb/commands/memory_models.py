"""Models that exist only in memory: from text or from a fit, and writing one to a file."""

import textwrap
from pathlib import Path

from prmdb.errors import ModelError
from prmdb.model import limits
from prmdb.model.fitted_tables import relocate_tables
from prmdb.model.loader import parse_model
from prmdb.model.text_edits import ModelTextEditor
from prmdb.options import InferenceOptions
from prmdb.output.fingerprints import compute_digest
from prmdb.output.model_files import open_derived_model_file, rebase_database_location
from prmdb.output.result import Result
from prmdb.session import Project
from prmdb.source.open_source import DbArgument
lazy from prmdb.commands.learn import fit_model

# The path of a model in memory is no file. It names the model in messages, and relative paths start at its directory.
_TEXT_PATH = Path("from_yaml")


def parse_project(text: str, db: DbArgument, encoding: str | None) -> Project:
    """Parse the model `text`, which may be indented as a whole."""
    if len(text.encode(errors="replace")) > limits.MAX_FILE_BYTES:
        problem = f"a model may hold at most {limits.MAX_FILE_BYTES:,} bytes"
        raise ModelError(_TEXT_PATH.name, problem, "keep long lists of rows in tables")
    model = parse_model(textwrap.dedent(text.removeprefix("\ufeff")), _TEXT_PATH)
    return Project(model._replace(origin_digest=compute_digest(model.text)), db, encoding)


def fit_project(project: Project, options: InferenceOptions) -> tuple[Project, Result]:
    """Fit the model of `project` as `learn` does, without writing a file. Return it and the estimates."""
    path = project.model.path.with_name(f"{project.model.path.stem.removesuffix('_fitted')}_fitted")
    fitted, estimates = fit_model(project, options, path)
    # Every fit of one model has the same identity, so that it can refresh the results of an earlier one.
    origin_digest = project.model.origin_digest or compute_digest(ascii(str(project.model.path.resolve())))
    model = parse_model(fitted.text, path, fitted.table_content)._replace(origin_digest=origin_digest)
    return project._replace(model=model, table_content=fitted.table_content), estimates


def save_model(project: Project, out: Path, overwrite: bool) -> None:
    """Write the model of `project` to `out`, with its large tables beside it."""
    command = "save" if project.table_content is None else "learn"
    file = open_derived_model_file(command, project, out, "keep long lists of rows in tables", overwrite)
    editor = ModelTextEditor(project.model)
    text = editor.apply_edits((), rebase_database_location(project, editor.database_text, out))
    text, tables = relocate_tables(project.model._replace(text=text), project.table_content, out)
    file.write_model(text, table_content=tables)
