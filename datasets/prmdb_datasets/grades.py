"""Generator of the grades dataset: independent students and their grades, the simplest model with a foreign key."""

from pathlib import Path

import numpy as np

from prmdb_datasets.drawing import check_counts, check_fractions, generate_ids, sample_bernoulli, sample_categorical
from prmdb_datasets.storing import GeneratedTable, format_provenance, write_database

MODEL = Path(__file__).with_name("grades.yaml")


def generate(path: str | Path, students: int = 1000, registrations: int = 10, seen: float = 0.5, seed: int = 0) -> Path:
    """Write a new database to `path`, and return the path. Keys start at 1.

    Args:
        registrations: The number of registrations of each student.
        seen: The fraction of grades that are not NULL.
    """
    check_counts(1, students=students)
    check_counts(0, registrations=registrations, seed=seed)
    check_fractions(seen=seen)
    rng = np.random.default_rng(seed)
    registration_count = students * registrations
    smart = sample_bernoulli(rng, 0.4, students).repeat(registrations)
    understands = sample_bernoulli(rng, np.where(smart, 0.85, 0.3), registration_count)
    distributions = np.where(understands[:, None], [0.05, 0.25, 0.7], [0.5, 0.4, 0.1])
    return write_database(
        path,
        format_provenance("grades", students=students, registrations=registrations, seen=seen, seed=seed),
        GeneratedTable("CREATE TABLE student (id INT PRIMARY KEY)", {"id": generate_ids(students)}),
        GeneratedTable(
            "CREATE TABLE registration (id INT PRIMARY KEY, student_id INT NOT NULL REFERENCES student, grade TEXT)",
            {
                "id": generate_ids(registration_count),
                "student_id": generate_ids(students).repeat(registrations),
                "grade": sample_categorical(
                    rng, ["C", "B", "A"], distributions, sample_bernoulli(rng, seen, registration_count)
                ),
            },
        ),
    )
