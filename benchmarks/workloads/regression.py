"""regression: `learn` a regression of OULAD's four final results on 15 covariates, from 32,593 joined rows.

Both sides read one Parquet file, encode its columns and fit. prmdb also chooses a smooth for each number and the
strength of each penalty, and writes the model. scikit-learn fits a multinomial logistic regression that is linear in
the standardized numbers, with an indicator for each NULL. The models differ, so each side must reproduce the frequency
of each result, as any fit with intercepts does, and prmdb's log loss must not exceed scikit-learn's.
"""

import json
from typing import Any

import duckdb
import numpy as np
import pandas as pd

from benchmarks import prmdb_side
from benchmarks.checks import AnswerMismatchError
from benchmarks.clock import Clock
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload, require_speedup

TABLES = ("studentInfo", "studentRegistration", "studentAssessment", "assessments")
STATES = ["Distinction", "Fail", "Pass", "Withdrawn"]
FREQUENCY_TOLERANCE = 2e-3
FEATURE_SQL = """
    WITH submitted AS (
        SELECT code_module, code_presentation, id_student, avg(score) AS mean_score, count(*) AS submitted_count,
               avg(date_submitted - date) AS mean_days_late
        FROM 'studentAssessment.csv' JOIN 'assessments.csv' USING (id_assessment) GROUP BY ALL
    ), due AS (SELECT code_module, code_presentation, count(*) AS due_count FROM 'assessments.csv' GROUP BY ALL)
    SELECT * EXCLUDE (id_student, submitted_count, due_count), coalesce(submitted_count, 0) AS submitted_count,
           coalesce(due_count, 0) - coalesce(submitted_count, 0) AS missed_count
    FROM 'studentInfo.csv' JOIN 'studentRegistration.csv' USING (code_module, code_presentation, id_student)
    LEFT JOIN submitted USING (code_module, code_presentation, id_student)
    LEFT JOIN due USING (code_module, code_presentation)
    ORDER BY hash(id_student), code_module, code_presentation
"""


def prepare_job(config: JobConfig) -> Job:
    job = Job(config, config.directory / "model.yaml", config.directory / "enrolments.parquet")
    with duckdb.connect(config={"file_search_path": str(config.data_directory / "data/oulad")}) as connection:
        rows = connection.sql(FEATURE_SQL + " LIMIT 1000" * config.tiny)
        rows.write_parquet(str(job.db))
        attribute = {"states": STATES, "regression": [name for name in rows.columns if name != "final_result"]}
    model = {"classes": {"Enrolment": {"table": "enrolments", "attributes": {"final_result": attribute}}}}
    job.model.write_text(json.dumps(model), encoding="utf-8")
    return job


def _read_outcomes(job: Job) -> np.ndarray:
    return pd.read_parquet(job.db).final_result.to_numpy()[:, None] == np.array(STATES)


def _fit_logistic_regression(job: Job) -> tuple[Any, np.ndarray]:
    from sklearn.linear_model import LogisticRegression  # type: ignore[import-untyped]

    table = pd.read_parquet(job.db)
    outcomes, numbers = table.pop("final_result"), table.select_dtypes("number").astype(float)
    indicators = pd.get_dummies(table.drop(columns=numbers.columns).astype(str))
    features = np.c_[indicators, ((numbers - numbers.mean()) / numbers.std()).fillna(0), numbers.isna()].astype(float)
    return LogisticRegression(max_iter=300).fit(features, outcomes), features


def run_scikit_learn(job: Job, clock: Clock) -> Answers:
    with clock.measure_run():
        estimator, features = _fit_logistic_regression(job)
    return Answers({"frequencies": estimator.predict_proba(features).mean(axis=0)})


def run_learn(job: Job, clock: Clock) -> Answers:
    fitted_job = job._replace(model=job.get_temp_path("fitted.yaml"))
    with clock.measure_run():
        prmdb_side.open_model(job).learn(fitted_job.model)
    forecasts = prmdb_side.open_model(fitted_job).query("Enrolment.final_result", forget="Enrolment.final_result")
    probabilities, outcomes = forecasts.probability.to_numpy().reshape(-1, len(STATES)), _read_outcomes(job)
    estimator, features = _fit_logistic_regression(job)
    log_loss, peer_log_loss = (
        -np.log(part[outcomes]).mean() for part in (probabilities, estimator.predict_proba(features))
    )
    if not job.config.tiny and log_loss > peer_log_loss:
        raise AnswerMismatchError(f"the log loss is {log_loss:.4f}, and scikit-learn's is {peer_log_loss:.4f}")
    return Answers({"frequencies": probabilities.mean(axis=0)})


def compute_frequencies(job: Job) -> Answers:
    return Answers({"frequencies": _read_outcomes(job).mean(axis=0)}, FREQUENCY_TOLERANCE)


REGRESSION = Comparison(
    Side("prmdb", run_learn, compute_frequencies),
    Side("scikit-learn", run_scikit_learn, compute_frequencies),
    require_speedup(1),
)
WORKLOADS = [
    Workload(
        33, "regression", prepare_job, (REGRESSION,), required_files=tuple(f"data/oulad/{name}.csv" for name in TABLES)
    )
]
