"""Generator of the retention dataset: a college's raw tables, with no declared key, and who dropped out of a course."""

from pathlib import Path

import numpy as np
import pandas as pd
lazy from scipy import special

from prmdb_datasets.drawing import check_counts, generate_ids, sample_bernoulli
from prmdb_datasets.storing import GeneratedTable, format_provenance, write_database

MODEL = Path(__file__).with_name("retention.yaml")

_COURSES: dict[str, list] = {
    "course_id": ["ART1", "BIO1", "ECO1", "HIS1", "MAT1", "PHY1"],
    "lab_hours": [0, 4, 0, 0, 2, 6],
}
_COURSES_PER_STUDENT, _QUIZ_COUNT = 2, 4
_FIRST_YEAR, _CURRENT_YEAR = 2021, 2025


def generate(path: str | Path, students: int = 600, seed: int = 0) -> Path:
    """Write a new database to `path`, and return the path.

    Mentors are assigned at random. The outcomes of the current year are NULL. A missed quiz has no row.
    """
    check_counts(1, students=students)
    check_counts(0, seed=seed)
    rng = np.random.default_rng(seed)
    student_ids, ability = 1000 + generate_ids(students), rng.normal(size=students)
    job_hours = rng.choice([0, 0, 8, 16, 24, 32], students)
    student_rows = np.arange(students).repeat(_COURSES_PER_STUDENT)
    course_rows = rng.random((students, len(_COURSES["course_id"]))).argsort(axis=1)[:, :_COURSES_PER_STUDENT].ravel()
    keys = {"student_id": student_ids[student_rows], "course_id": np.array(_COURSES["course_id"])[course_rows]}
    count = len(student_rows)
    years = _FIRST_YEAR + student_rows * (_CURRENT_YEAR - _FIRST_YEAR + 1) // students
    is_mentored = sample_bernoulli(rng, 0.3, count)

    is_taken = rng.random((count, _QUIZ_COUNT)) < rng.beta(5, 1.5, (count, 1))
    scores = np.clip(62 + 13 * ability[student_rows, None] + rng.normal(0, 10, is_taken.shape), 0, 100).round()
    taken_counts = is_taken.sum(axis=1)
    mean_scores = np.where(taken_counts, (scores * is_taken).sum(axis=1) / np.maximum(taken_counts, 1), 50)
    log_odds = (
        -1.9
        - 0.06 * (mean_scores - 62)
        + 0.7 * (_QUIZ_COUNT - taken_counts)
        + 0.07 * np.maximum(job_hours[student_rows] - 10, 0)
        - 1.1 * is_mentored
    )
    has_dropped_out = pd.array(sample_bernoulli(rng, special.expit(log_odds), count), "boolean")
    has_dropped_out[years == _CURRENT_YEAR] = pd.NA
    enrolment_rows, weeks = np.nonzero(is_taken)
    return write_database(
        path,
        format_provenance("retention", students=students, seed=seed),
        GeneratedTable(
            "CREATE TABLE student (student_id INT, region TEXT, age INT, job_hours INT)",
            {
                "student_id": student_ids,
                "region": rng.choice(["east", "north", "south", "west"], students),
                "age": 18 + rng.geometric(0.2, students),
                "job_hours": job_hours,
            },
        ),
        GeneratedTable("CREATE TABLE course (course_id TEXT, lab_hours INT)", _COURSES),
        GeneratedTable(
            "CREATE TABLE enrolment (student_id INT, course_id TEXT, year INT, mentored BOOL, dropped_out BOOL)",
            {**keys, "year": years, "mentored": is_mentored, "dropped_out": has_dropped_out},
        ),
        GeneratedTable(
            "CREATE TABLE quiz (student_id INT, course_id TEXT, week INT, score INT)",
            {
                **{name: values[enrolment_rows] for name, values in keys.items()},
                "week": weeks + 1,
                "score": scores[is_taken].astype(int),
            },
        ),
    )
