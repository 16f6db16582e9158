"""league, insteval: all marginals to ±0.01, for a part-played Premier League season and for 73,421 course ratings.

prmdb reads the CSV file and stores every marginal. JAGS runs one chain until its widest 95% interval is ±0.01; on
InstEval that would take far longer than the timeout, so its time is scaled up from 200 sweeps. Each side must agree,
within its own error, with a reference from 16 long Gibbs chains, and prmdb must report no error above 0.01.
"""

from functools import partial

import pandas as pd

from benchmarks import prmdb_side
from benchmarks.checks import AnswerMismatchError
from benchmarks.clock import Clock
from benchmarks.oracles.reference import read_reference
from benchmarks.peers import football, jags
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload, require_speedup

LEAGUE_FILES = ("models/league.yaml", "data/football/premier_league_2025-26_partial.csv", "reference/league.csv")
INSTEVAL_FILES = ("models/insteval.yaml", "data/insteval/InstEval.csv", "reference/insteval.csv")


def prepare_league(config: JobConfig) -> Job:
    """Return the league job. Its warm-up uses the same data at a looser tolerance, since a smaller league would be
    solved exactly.
    """
    model, games, _ = LEAGUE_FILES
    return Job(config, config.data_directory / model, config.data_directory / games)


def prepare_insteval(config: JobConfig) -> Job:
    model, ratings = (config.data_directory / path for path in INSTEVAL_FILES[:2])
    if not config.tiny:
        return Job(config, model, ratings)
    pd.read_csv(ratings, nrows=3_000).to_csv(first_rows := config.directory / ratings.name, index=False)
    return Job(config, model, first_rows)


def get_tolerance(job: Job) -> float:
    return 0.05 if job.config.tiny else jags.TOLERANCE


def run_infer(job: Job, clock: Clock, checked_states: prmdb_side.CheckedStates) -> Answers:
    method = "sample" if job.config.tiny else "auto"
    answers = prmdb_side.run_infer(job, clock, checked_states, method=method, tolerance=get_tolerance(job))
    if answers.error > get_tolerance(job):
        raise AnswerMismatchError(f"it reports an error of {answers.error:.3g}, above the tolerance")
    return answers


def read_insteval_reference(job: Job) -> Answers | None:
    return None if job.config.tiny else read_reference("insteval", job)


read_league_reference = partial(read_reference, "league")
LEAGUE = Comparison(
    Side(
        "prmdb",
        partial(run_infer, checked_states={"Team.strength": football.STRENGTHS.tolist()}),
        read_league_reference,
    ),
    Side("JAGS", jags.sample_league, read_league_reference, slow=True),
    require_speedup(10),
)
INSTEVAL_STATES = {"Student.leniency": range(-2, 3), "Lecturer.quality": range(-3, 4)}
INSTEVAL = Comparison(
    Side("prmdb", partial(run_infer, checked_states=INSTEVAL_STATES), read_insteval_reference),
    Side("JAGS, scaled up", jags.sample_insteval, read_insteval_reference, slow=True),
    require_speedup(100),
)
WORKLOADS = [
    Workload(2, "league", prepare_league, (LEAGUE,), required_files=LEAGUE_FILES),
    Workload(2, "insteval", prepare_insteval, (INSTEVAL,), required_files=INSTEVAL_FILES, max_seeds=1),
]
