"""`OpenModel`, which has one method for each command that reads a model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, Unpack, overload

import pandas as pd

from prmdb.api.budgeting import enforce_limits
from prmdb.api.gc_threshold import raise_gc_threshold
from prmdb.api.keywords import (
    MARGINAL_KEYWORDS,
    Limits,
    Question,
    Scenarios,
    Strings,
    parse_keywords,
    parse_optional_path,
    parse_optional_string,
    parse_path,
    parse_results_path,
    parse_states,
    parse_string,
    parse_strings,
)
from prmdb.commands.check import run_check
from prmdb.commands.infer import run_infer
from prmdb.commands.query import run_query
from prmdb.commands.status import run_status
from prmdb.errors import QuestionError
from prmdb.model.spec import State
from prmdb.options import QueryModifiers
from prmdb.output.files import resolve_output_target
from prmdb.output.result import Result, convert_to_frame
from prmdb.session import Project
lazy from prmdb.commands.export import run_export
lazy from prmdb.commands.learn import run_learn
lazy from prmdb.commands.map import run_map
lazy from prmdb.commands.memory_models import fit_project, save_model
lazy from prmdb.commands.plan import explain_plan
lazy from prmdb.explain.run import explain
lazy from prmdb.iconize import iconize_class
lazy from prmdb.learning.backtest import backtest
lazy from prmdb.prediction.anomalies import run_anomalies
lazy from prmdb.prediction.predict import run_predict
lazy from prmdb.report.run import ReportContents, write_report
lazy from prmdb.report.svg import render_notebook_svg
lazy from prmdb.scenarios.run import run_whatif
lazy from prmdb.simulation.sample import run_sample
lazy from prmdb.simulation.simulate import run_simulate


class OpenModel:
    """A model and its data source, as `prmdb.open`, `prmdb.from_yaml` and `fit` return it.

    Each call reads the tables again and keeps no connection open, so there is nothing to close. The notes that a
    command would print are in the frame's `attrs["notes"]`. Errors are subclasses of `PrmdbError`.

    With `out`, a method that also takes `table` writes its frame to a .csv, .json, .parquet or .xlsx file, or to
    `table` (by default the method's name) in a .duckdb file.

    An existing output is replaced only if prmdb wrote it and it is unedited, or with `overwrite=True`. The model and
    the source tables are never replaced.

    Attributes:
        estimates: For a model that `fit` returned, the frame that `learn` would have. Otherwise None.
    """

    def __init__(self, project: Project, estimates: pd.DataFrame | None = None) -> None:
        self._project, self.estimates = project, estimates

    def __repr__(self) -> str:
        return f"<prmdb model {self._project.model.path}>"

    def _repr_svg_(self) -> str | None:
        """Return the class graph, which a notebook displays for the model."""
        return render_notebook_svg(self._project)

    @raise_gc_threshold()
    @enforce_limits
    def check(self, **limits: Unpack[Limits]) -> pd.DataFrame:
        """Validate the model against the data, and count each class's rows, observations and unknowns."""
        _, options = parse_keywords(limits, Limits)
        return convert_to_frame(run_check(self._project, options))

    @raise_gc_threshold()
    @enforce_limits
    def query(
        self,
        *expressions: Strings,
        where: str | None = None,
        top: int | None = None,
        summary: bool = False,
        group_by: Strings | None = None,
        with_: Strings | None = None,
        out: str | Path | None = None,
        table: str | None = None,
        overwrite: bool = False,
        **question: Unpack[Question],
    ) -> pd.DataFrame:
        """Return the posterior of each expression, as `variable, state, probability, error, method`.

        For an expression over a whole class, such as "Student.smart", `where` filters the rows by their columns, and
        `top` keeps that many rows of highest mean. A real has one row, with `mean, sd, lower, upper`, and with
        `summary` so has every numeric or boolean variable. `with_` adds plain columns of each variable's row.
        `group_by` splits an aggregate over a whole class. `prmdb.api.Question` describes the other keywords.
        """
        modifiers, options = parse_keywords(question, Question)
        finish_result, where = (
            self._prepare_output("query", out, table, overwrite),
            parse_optional_string("where", where),
        )
        return finish_result(
            run_query(
                self._project,
                parse_strings("query", *expressions),
                modifiers,
                options,
                where,
                top,
                summary=summary,
                group_by=parse_strings("group_by", group_by),
                with_=parse_strings("with_", with_),
            )
        )

    @raise_gc_threshold()
    @enforce_limits
    def predict(
        self,
        attribute: str,
        *,
        where: str | None = None,
        top: int | None = None,
        state: State | Sequence[State] | None = None,
        reasons: int | None = None,
        with_: Strings | None = None,
        out: str | Path | None = None,
        table: str | None = None,
        overwrite: bool = False,
        **question: Unpack[Question],
    ) -> pd.DataFrame:
        """Return a row for each instance on which `attribute`, such as "Exam.passed", is unknown.

        The columns are the keys, those of `with_`, the attribute's columns in its class's view, `error` and `method`.
        `state`, one or several, adds their total `probability` and ranks the rows by it. `top` keeps that many rows: by
        default those of highest mean. `reasons` adds that many of the largest terms of a `regression`.
        `prmdb.api.Question` describes the other keywords.
        """
        modifiers, options = parse_keywords(question, Question)
        finish_result = self._prepare_output("predict", out, table, overwrite)
        return finish_result(
            run_predict(
                self._project,
                parse_string("attribute", attribute),
                modifiers,
                options,
                where=parse_optional_string("where", where),
                top=top,
                states=parse_states(state),
                reasons=reasons,
                with_=parse_strings("with_", with_),
            )
        )

    @raise_gc_threshold()
    @enforce_limits
    def anomalies(
        self,
        attribute: str,
        *,
        where: str | None = None,
        top: int | None = None,
        with_: Strings | None = None,
        out: str | Path | None = None,
        table: str | None = None,
        overwrite: bool = False,
        **question: Unpack[Question],
    ) -> pd.DataFrame:
        """Compare each observation of `attribute` with its prediction from all other evidence, most surprising first.

        The columns are the keys, those of `with_`, and `observed, expected, probability, p_value, error, method`.
        `where` selects the rows to assess, and `top` limits them. `prmdb.api.Question` describes the other keywords.
        """
        modifiers, options = parse_keywords(question, Question)
        finish_result = self._prepare_output("anomalies", out, table, overwrite)
        return finish_result(
            run_anomalies(
                self._project,
                parse_string("attribute", attribute),
                modifiers,
                options,
                where=parse_optional_string("where", where),
                top=top,
                with_=parse_strings("with_", with_),
            )
        )

    @raise_gc_threshold()
    @enforce_limits
    def whatif(
        self,
        scenarios: Scenarios,
        target: Strings | None = None,
        *,
        summary: bool = False,
        group_by: Strings | None = None,
        with_: Strings | None = None,
        out: str | Path | None = None,
        table: str | None = None,
        overwrite: bool = False,
        **question: Unpack[Question],
    ) -> pd.DataFrame:
        """Evaluate `target` per scenario, as `scenario, variable, state, baseline, probability, delta, error, method`.

        `scenarios` is a frame, a table name, a SELECT, or a CSV, Parquet or Excel file, with the columns `scenario,
        action, class, key, where, attribute, value`. `summary`, `group_by` and `with_` are as for `query`.
        `prmdb.api.Question` describes the other keywords.
        """
        modifiers, options = parse_keywords(question, Question)
        finish_result = self._prepare_output("whatif", out, table, overwrite, scenarios)
        return finish_result(
            run_whatif(
                self._project,
                scenarios,
                parse_strings("target", target),
                modifiers,
                options,
                summary=summary,
                group_by=parse_strings("group_by", group_by),
                with_=parse_strings("with_", with_),
            )
        )

    @raise_gc_threshold()
    @enforce_limits
    def simulate(
        self,
        sql: str | Path,
        *,
        worlds: int = 10_000,
        scenarios: Scenarios | None = None,
        out: str | Path | None = None,
        table: str | None = None,
        overwrite: bool = False,
        **question: Unpack[Question],
    ) -> pd.DataFrame:
        """Run `sql` on `worlds` posterior samples, and return each distinct row with its `probability` and `error`.

        `sql` is a SELECT or the path of a file that holds one. In each world, each class is a table whose unobserved
        values are sampled. `scenarios`, as for `whatif`, adds `scenario, baseline, delta, method`, and `error` is then
        that of `delta`. `prmdb.api.Question` describes the other keywords; `tolerance` does not apply.
        """
        modifiers, options = parse_keywords(question, Question, excluded=MARGINAL_KEYWORDS)
        finish_result = self._prepare_output("simulate", out, table, overwrite, sql, scenarios)
        return finish_result(run_simulate(self._project, sql, modifiers, options, worlds, scenarios))

    @overload
    def explain(
        self, *expressions: Strings, plan: Literal[True], live: bool = False, **question: Unpack[Question]
    ) -> str: ...

    @overload
    def explain(
        self,
        *expressions: Strings,
        plan: Literal[False] = False,
        top: int | None = None,
        candidate: Strings | None = None,
        with_: Strings | None = None,
        out: str | Path | None = None,
        table: str | None = None,
        overwrite: bool = False,
        **question: Unpack[Question],
    ) -> pd.DataFrame: ...

    @raise_gc_threshold()
    @enforce_limits
    def explain(
        self,
        *expressions: Strings,
        plan: bool = False,
        live: bool = False,
        top: int | None = None,
        candidate: Strings | None = None,
        with_: Strings | None = None,
        out: str | Path | None = None,
        table: str | None = None,
        overwrite: bool = False,
        **question: Unpack[Question],
    ) -> pd.DataFrame | str:
        """Return an expression's posterior, its most influential observations, and the most informative unknowns.

        The `kind` column is "answer", "without" (the posterior with that observation retracted) or "next" (with the
        information gain in `bits`). `top` limits the last two, by default to 10 each, and `candidate` restricts what
        "next" may list. With `plan=True`, return as a string the plan of `query`, or with no expression of `infer`.
        """
        modifiers, options = parse_keywords(question, Question)
        expression_texts = parse_strings("explain", *expressions)
        inapplicable = (
            {"top": top, "candidate": candidate, "with_": with_, "out": out, "table": table}
            if plan
            else {"live": live or None}
        )
        if invalid_keywords := [keyword for keyword, value in inapplicable.items() if value is not None]:
            raise QuestionError(invalid_keywords[0], f"it does not go with plan={plan}", "leave it out")
        if plan:
            return explain_plan(self._project, expression_texts, modifiers, options, live)
        finish_result = self._prepare_output("explain", out, table, overwrite)
        return finish_result(
            explain(
                self._project,
                expression_texts,
                modifiers,
                options,
                top,
                parse_strings("candidate", candidate),
                with_=parse_strings("with_", with_),
            )
        )

    @raise_gc_threshold()
    @enforce_limits
    def map(
        self,
        *attributes: Strings,
        where: str | None = None,
        with_: Strings | None = None,
        out: str | Path | None = None,
        table: str | None = None,
        overwrite: bool = False,
        **question: Unpack[Question],
    ) -> pd.DataFrame:
        """Return the most probable joint assignment, as `variable, state, method`.

        With `attributes`, the other variables are summed out (marginal MAP), and `where` filters a named class's rows.
        `method` is "approximate" in the result if exact inference does not fit.
        `prmdb.api.Question` describes the other keywords; `tolerance` does not apply.
        """
        modifiers, options = parse_keywords(question, Question, excluded=MARGINAL_KEYWORDS)
        finish_result, where = self._prepare_output("map", out, table, overwrite), parse_optional_string("where", where)
        return finish_result(
            run_map(
                self._project,
                parse_strings("map", *attributes),
                modifiers,
                options,
                where,
                with_=parse_strings("with_", with_),
            )
        )

    @raise_gc_threshold()
    @enforce_limits
    def backtest(
        self,
        target: str,
        *,
        by: str | None = None,
        from_: object = None,
        keep: Strings = (),
        refit_every: int | None = None,
        against: str | None = None,
        predictions: str | Path | None = None,
        with_: Strings | None = None,
        out: str | Path | None = None,
        table: str | None = None,
        overwrite: bool = False,
        **question: Unpack[Question],
    ) -> pd.DataFrame:
        """Score held-out forecasts of `target`, as `fold, rows, log_loss, brier, baseline_log_loss`.

        The folds are random, or with `by` walk forward over its values, starting at `from_`. On a held-out row only the
        attributes in `keep` stay observed. The parameters are fitted on every `refit_every`-th fold. `against` is a
        rival's probability of a boolean target, and `predictions` a file for the forecasts. Of the keywords of
        `prmdb.api.Question`, it takes `method`, `tolerance`, `max_seconds`, `seed` and those of `Limits`.
        """
        _, options = parse_keywords(question, Question, excluded=QueryModifiers._fields)
        by, start = (None if value is None else str(value) for value in (by, from_))
        finish_result, file = (
            self._prepare_output("backtest", out, table, overwrite),
            parse_optional_path("predictions", predictions),
        )
        return finish_result(
            backtest(
                self._project,
                str(target),
                options,
                by,
                start,
                file,
                parse_strings("keep", keep),
                overwrite,
                refit_every=refit_every,
                against=parse_optional_string("against", against),
                with_=parse_strings("with_", with_),
            )
        )

    @raise_gc_threshold()
    @enforce_limits
    def sample(self, out: str | Path, *, overwrite: bool = False, **question: Unpack[Question]) -> pd.DataFrame:
        """Write one posterior sample to the DuckDB file `out`, and return each table's `rows` and `filled` cells.

        `prmdb.api.Question` describes the other keywords; `tolerance` does not apply.
        """
        modifiers, options = parse_keywords(question, Question, excluded=MARGINAL_KEYWORDS)
        return convert_to_frame(run_sample(self._project, modifiers, options, parse_path("out", out), overwrite))

    @raise_gc_threshold()
    @enforce_limits
    def infer(
        self,
        *,
        out: str | Path | None = None,
        schema: str = "posterior",
        live: bool = False,
        factors: bool = False,
        draws: int | None = None,
        overwrite: bool = False,
        **question: Unpack[Question],
    ) -> pd.DataFrame:
        """Publish every posterior as SQL views in `schema`, and return a summary of the views.

        The views are written to the DuckDB file `out`, or else to the source. If `out` is a directory, or a text that
        ends in `/`, each is a Parquet file there. With `live`, they compute from the tables
        when read, and so reflect every change. `factors` adds the factor of each attribute, and `draws` that many joint
        worlds. `prmdb.api.Question` describes the other keywords.
        """
        modifiers, options = parse_keywords(question, Question)
        output_path = parse_results_path("out", out)
        return convert_to_frame(
            run_infer(
                self._project,
                modifiers,
                options,
                output_path,
                parse_string("schema", schema),
                live,
                overwrite,
                factors,
                draws,
            )
        )

    @raise_gc_threshold()
    @enforce_limits
    def status(
        self, *, out: str | Path | None = None, schema: str = "posterior", **limits: Unpack[Limits]
    ) -> pd.DataFrame:
        """Describe the posteriors that `infer` stored. Raise `StaleError` if the model or the data has changed."""
        _, options = parse_keywords(limits, Limits)
        return convert_to_frame(
            run_status(self._project, options, parse_results_path("out", out), parse_string("schema", schema))
        )

    @raise_gc_threshold()
    @enforce_limits
    def export(
        self, out: str | Path, *, standard: bool = False, overwrite: bool = False, **question: Unpack[Question]
    ) -> pd.DataFrame:
        """Write the ground network to the .bif or .uai file `out`, and its evidence to a file beside it.

        `standard` omits from a UAI file the copies of parents that pyAgrum needs. `prmdb.api.Question` describes
        `given`, `do`, `likelihood`, `forget` and `new`.
        """
        modifiers, options = parse_keywords(
            question, Question, excluded=(*MARGINAL_KEYWORDS, "method", "max_seconds", "seed", "executor")
        )
        return convert_to_frame(
            run_export(self._project, modifiers, options, parse_path("out", out), standard, overwrite)
        )

    @raise_gc_threshold()
    @enforce_limits
    def report(
        self,
        out: str | Path,
        *,
        title: str | None = None,
        query: Strings = (),
        where: str | None = None,
        top: int | None = None,
        whatif: Scenarios | None = None,
        target: Strings = (),
        simulate: str | Path | Sequence[str | Path] = (),
        worlds: int | None = None,
        scenarios: Scenarios | None = None,
        backtest: str | None = None,
        by: str | None = None,
        from_: object = None,
        keep: Strings = (),
        overwrite: bool = False,
        **question: Unpack[Question],
    ) -> pd.DataFrame:
        """Write the class graph and the posteriors to the .html file `out`, or the graph alone to an .svg file.

        `query`, with `where` and `top`, selects the posteriors; the default is every attribute. `whatif` (with
        `target`), `simulate` (with `worlds` and `scenarios`) and `backtest` (with `by`, `from_` and `keep`) each add
        charts of that method's result. `prmdb.api.Question` describes the other keywords.
        """
        modifiers, options = parse_keywords(question, Question)
        queries, targets = parse_strings("query", query), parse_strings("target", target)
        selects = tuple(simulate) if isinstance(simulate, list | tuple) else (simulate,) if simulate else ()
        contents = ReportContents(
            title,
            queries,
            parse_optional_string("where", where),
            top,
            whatif,
            targets,
            selects,
            worlds,
            scenarios,
            backtest,
            by,
            from_,
            parse_strings("keep", keep),
        )
        return convert_to_frame(
            write_report(self._project, parse_path("out", out), contents, modifiers, options, overwrite)
        )

    @raise_gc_threshold()
    @enforce_limits
    def learn(self, out: str | Path, *, overwrite: bool = False, **question: Unpack[Question]) -> pd.DataFrame:
        """Fit the parameters and `parents` tables, and write the fitted model to `out`.

        Returns `parameter, value, standard_error, pinned`. Of the keywords of `prmdb.api.Question`, it takes `method`,
        `max_seconds`, `seed` and those of `Limits`.
        """
        _, options = parse_keywords(question, Question, excluded=(*QueryModifiers._fields, *MARGINAL_KEYWORDS))
        return convert_to_frame(run_learn(self._project, options, parse_path("out", out), overwrite))

    @raise_gc_threshold()
    @enforce_limits
    def fit(self, **question: Unpack[Question]) -> OpenModel:
        """Fit the model as `learn` does, and return the fitted model on the same tables, without writing a file.

        This model is unchanged. Of the keywords of `prmdb.api.Question`, it takes those that `learn` does.
        """
        _, options = parse_keywords(question, Question, excluded=(*QueryModifiers._fields, *MARGINAL_KEYWORDS))
        project, estimates = fit_project(self._project, options)
        return OpenModel(project, convert_to_frame(estimates))

    def save(self, out: str | Path, *, overwrite: bool = False) -> None:
        """Write the model to the file `out`, and any large fitted tables to a file beside it."""
        save_model(self._project, parse_path("out", out), overwrite)

    @raise_gc_threshold()
    @enforce_limits
    def iconize(
        self, class_name: str, out: str | Path, *, overwrite: bool = False, **limits: Unpack[Limits]
    ) -> pd.DataFrame:
        """Write to `out` a model in which tables replace the private attributes and parts of `class_name`.

        Returns `attribute, given, cases` for each table.
        """
        _, options = parse_keywords(limits, Limits)
        return convert_to_frame(
            iconize_class(self._project, str(class_name), options, parse_path("out", out), overwrite)
        )

    def _prepare_output(
        self, command: str, out: str | Path | None, table: str | None, overwrite: bool, *inputs: object
    ) -> Callable[[Result], pd.DataFrame]:
        """Return a function that saves a result to `out`, if that is set, and converts it to a frame.

        An `out` that cannot be written, or that is one of `inputs`, raises now, before any computation.
        """
        table_name = None if table is None else str(table)
        target = resolve_output_target(command, parse_optional_path("out", out), table_name, overwrite)
        if target is None:
            return convert_to_frame
        target.check_writable(self._project, *inputs)
        return lambda result: convert_to_frame(
            result._replace(notes=(*result.notes, target.save_result(result, self._project.table_source)))
        )
