"""target-search: forecasts of OULAD's four final results from its five raw tables, on five random folds.

prmdb runs `init --target` and then `backtest` on the unedited model. The peer joins 15 features by hand, and
cross-validates scikit-learn's boosted trees with their default options. The trees must reproduce their known log loss
to within the variation among folds, and prmdb's target is to exceed neither figure. Both must forecast every row.
"""

import duckdb
import numpy as np
import pandas as pd

import prmdb
from benchmarks.checks import AnswerMismatchError
from benchmarks.clock import Clock
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload, allow_slowdown
from benchmarks.workloads.regression import FEATURE_SQL, TABLES

FILES = tuple(f"data/oulad/{name}.csv" for name in (*TABLES, "courses"))
TREES_LOG_LOSS, TREES_TOLERANCE = 0.9113, 0.005
FOLD_COUNT, TINY_STUDENT_STRIDE, MAX_SECONDS = 5, 40, 300


def prepare_job(config: JobConfig) -> Job:
    (directory := config.directory / "oulad").mkdir()
    for path in (config.data_directory / file for file in FILES):
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
        if config.tiny and "id_student" in table:
            table = table[table.id_student.astype(int) % TINY_STUDENT_STRIDE == 0]
        table.to_csv(directory / path.name, index=False)
    return Job(config, config.directory / "model.yaml", directory)


def run_search(job: Job, clock: Clock) -> Answers:
    with clock.measure_run():
        prmdb.init(job.db, target="studentInfo.final_result", out=job.model)
        scores = prmdb.open(job.model).backtest("StudentInfo.final_result", seed=job.config.seed)
    total = scores.iloc[-1]
    return Answers({"rows": np.array([total.rows])}, log_loss=total.log_loss)


def run_boosted_trees(job: Job, clock: Clock) -> Answers:
    from sklearn import ensemble, metrics, model_selection  # type: ignore[import-untyped]

    with clock.measure_run(), duckdb.connect(config={"file_search_path": str(job.db)}) as connection:
        table = connection.sql(FEATURE_SQL).df()
        outcomes, numbers = table.pop("final_result"), table.select_dtypes("number").astype(float)
        categories = table.drop(columns=numbers.columns).astype(str).astype("category")
        forecasts = model_selection.cross_val_predict(
            ensemble.HistGradientBoostingClassifier(random_state=0),
            pd.concat([categories, numbers], axis=1),
            outcomes,
            cv=model_selection.KFold(FOLD_COUNT, shuffle=True, random_state=job.config.seed),
            method="predict_proba",
        )
    log_loss = metrics.log_loss(outcomes, forecasts)
    if not job.config.tiny and abs(log_loss - TREES_LOG_LOSS) > TREES_TOLERANCE:
        raise AnswerMismatchError(f"the log loss of the trees is {log_loss:.4f}, and {TREES_LOG_LOSS} was expected")
    return Answers({"rows": np.array([len(forecasts)])}, log_loss=log_loss)


SEARCH = Comparison(
    Side("prmdb", run_search, max_seconds=MAX_SECONDS),
    Side("boosted trees", run_boosted_trees),
    allow_slowdown(5).add_condition(
        "and no higher loss", lambda ours, peer: ours.log_loss <= min(peer.log_loss, TREES_LOG_LOSS)
    ),
)
WORKLOADS = [Workload(32, "target-search", prepare_job, (SEARCH,), required_files=FILES, max_seeds=1)]
