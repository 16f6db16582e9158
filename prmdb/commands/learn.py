"""The `learn` command: parameter estimation, with the fitted values written to a new model file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prmdb.engines.settings import resolve_settings
from prmdb.errors import ModelError
from prmdb.learning.model_fit import fit_query
from prmdb.learning.parameters.compilation import compile_for_learning
from prmdb.learning.parameters.marking import is_learnable
from prmdb.learning.parameters.rewriting import FittedModel, FittedModelWriter
from prmdb.learning.parameters.summary import ParameterRow
from prmdb.model.fitted_tables import get_table_file_path
from prmdb.model.spec import ModelSpec
from prmdb.options import InferenceOptions
from prmdb.output.model_files import open_derived_model_file, rebase_database_location
from prmdb.output.result import Result
from prmdb.session import Project

_OVERSIZE_FIX = "give its tables fewer `parents`, or round the plain values among those"


def run_learn(project: Project, options: InferenceOptions, out: Path, overwrite: bool = False) -> Result:
    """Fit the model to the data, write the fitted model to `out`, and return the estimates."""
    out = out.expanduser()
    file = open_derived_model_file("learn", project, out, _OVERSIZE_FIX, overwrite)
    fitted, estimates = fit_model(project, options, out)
    file.write_model(fitted.text, table_content=fitted.table_content)
    tables_text = f", and its large tables to {get_table_file_path(out)}" * bool(fitted.table_content)
    return estimates._replace(notes=(*estimates.notes, f"Wrote {out}{tables_text}."))


def fit_model(project: Project, options: InferenceOptions, path: Path) -> tuple[FittedModel, Result]:
    """Fit the model's regressions, parameters and tables, without writing a file.

    Returns:
        The fitted model as it would be in the file `path`, and the estimates.
    """
    model, settings = project.model, resolve_settings(options)
    _check_learnable(model)
    model_text = FittedModelWriter(model)
    with project.connect_source(options) as source:
        fit = fit_query(model, compile_for_learning(source, model), settings)
    location = rebase_database_location(project, model_text.database_text, path)
    columns: Mapping[str, Any] = {name: [getattr(row, name) for row in fit.rows] for name in ParameterRow._fields}
    return fit.render_model(model_text, path, location), Result(columns, fit.notes)


def _check_learnable(model: ModelSpec) -> None:
    if not is_learnable(model):
        fix = "name the unknown numbers under `parameters`, or give an attribute `parents` or a `regression`"
        raise ModelError(model.path.name, "there is nothing to learn", fix)
