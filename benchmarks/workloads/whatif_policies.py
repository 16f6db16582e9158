"""whatif-policies: 1,000 policies on InstEval, each moving a section of 30 future ratings to another lecturer.

The target is the summary of the total of all 30,000 future ratings. The baseline is prmdb's own `query` of that
summary, with which the `baseline` column must agree. Each delta must agree with the one that the reference marginals
give. That treats a student and a lecturer as independent, as they nearly are for pairs drawn at random.
"""

import numpy as np
import pandas as pd
import yaml
from scipy.special import expit

from benchmarks import prmdb_side
from benchmarks.checks import AnswerMismatchError, require_agreement
from benchmarks.clock import Clock
from benchmarks.oracles.reference import read_reference
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload, allow_slowdown
from benchmarks.workloads.sampled import INSTEVAL_FILES, INSTEVAL_STATES, get_tolerance, prepare_insteval

TARGET = "sum(Rating.y) FILTER (WHERE Rating.section IS NOT NULL)"
SCENARIOS_FILE = "scenarios.csv"
SECTION_SIZE = 30


def prepare_job(config: JobConfig) -> Job:
    job, rng = prepare_insteval(config), np.random.default_rng(config.seed)
    ratings, section_count = pd.read_csv(job.db), 5 if config.tiny else 1_000
    sections = np.arange(section_count).repeat(SECTION_SIZE)
    old_lecturers, new_lecturers = rng.choice(ratings.d.unique(), (2, section_count))
    future = pd.DataFrame(
        {
            "rownames": ratings.rownames.max() + 1 + np.arange(len(sections)),
            "s": rng.choice(ratings.s.unique(), len(sections)),
            "d": old_lecturers[sections],
            "service": 0,
            "section": sections,
        }
    )
    (directory := config.directory / "policies").mkdir()
    pd.concat([ratings, future]).astype("Int64").to_csv(path := directory / job.db.name, index=False)
    lines = {"action": "set", "class": "Rating", "attribute": "lecturer", "value": new_lecturers}
    scenarios = pd.DataFrame({"scenario": range(section_count), **lines})
    scenarios["where"] = "section = " + scenarios.scenario.astype(str)
    scenarios.to_csv(job.get_temp_path(SCENARIOS_FILE), index=False)
    return job._replace(db=path)


def _get_options(job: Job) -> dict[str, object]:
    return {"summary": True, "tolerance": get_tolerance(job), "method": "sample" if job.config.tiny else "auto"}


def run_whatif(job: Job, clock: Clock) -> Answers:
    with clock.measure_run():
        result = prmdb_side.open_model(job).whatif(
            job.get_temp_path(SCENARIOS_FILE), target=[TARGET], seed=job.config.seed, **_get_options(job)
        )
    if (result.error > 5 * get_tolerance(job) * result.sd).any():
        raise AnswerMismatchError("it reports an error above the tolerance")
    if not job.config.tiny:
        deltas = Answers({"delta": result.delta.to_numpy()}, result.error.max())
        require_agreement(deltas, _compute_expected_deltas(job), "the reference")
    # `error` is that of the delta, and the baseline meets the tolerance.
    return Answers({TARGET: result.baseline.to_numpy()[:1]}, 5 * get_tolerance(job) * result.sd.max())


def run_query(job: Job, clock: Clock) -> Answers:
    with clock.measure_run():
        result = prmdb_side.open_model(job).query(TARGET, seed=job.config.seed + 1, **_get_options(job))
    return Answers({TARGET: result["mean"].to_numpy()}, result.error.max())


def _compute_expected_deltas(job: Job) -> Answers:
    parameters, reference = yaml.safe_load(job.model.read_text())["parameters"], read_reference("insteval", job)
    leniencies, qualities = (np.array(states) for states in INSTEVAL_STATES.values())
    scores = np.add.outer(parameters["kindness"] * leniencies, parameters["teaching"] * qualities)
    expected_ratings = 1 + sum(expit(scores - parameters[f"c{index}"]) for index in range(1, 5))
    ratings, scenarios = pd.read_csv(job.db), pd.read_csv(job.get_temp_path(SCENARIOS_FILE))
    future = ratings.dropna(subset="section")
    sections = future.section.to_numpy(int)
    students = reference.probabilities["Student.leniency"][np.searchsorted(np.unique(ratings.s), future.s)]
    old_lecturers, new_lecturers = (
        reference.probabilities["Lecturer.quality"][np.searchsorted(np.unique(ratings.d), keys)]
        for keys in (future.d, scenarios.value.to_numpy()[sections])
    )
    deltas = np.bincount(sections, ((students @ expected_ratings) * (new_lecturers - old_lecturers)).sum(axis=1))
    return Answers({"delta": deltas}, SECTION_SIZE * reference.error)


COMPARISON = Comparison(Side("prmdb", run_whatif), Side("`query`", run_query), allow_slowdown(3))
WORKLOADS = [Workload(31, "whatif-policies", prepare_job, (COMPARISON,), required_files=INSTEVAL_FILES, max_seeds=1)]
