"""Generator of the university dataset: professors, courses, students and registrations, with some grades pending."""

from pathlib import Path

import numpy as np

from prmdb_datasets.drawing import check_counts, check_fractions, generate_names, sample_bernoulli, sample_categorical
from prmdb_datasets.storing import GeneratedTable, format_provenance, write_database

MODEL = Path(__file__).with_name("university.yaml")

_PROFESSORS = np.array(["alder", "birch", "cedar"])
_COURSES = np.array(["algebra", "biology", "chemistry", "databases", "economics"])
_PROFESSOR_OF_COURSE = np.array([0, 1, 1, 2, 0])
_STUDENTS = """jane bob amara chen dmitri elif farid grace hugo ines kofi lena mateo nadia omar priya quinn rosa
    sven tara umar vera wei ximena yusuf zoe aiko bruno carla dev emil fatima goran hana ivan jonas"""
_COURSES_PER_STUDENT = 4
_GRADES = ["F", "C", "B", "A"]
# P(grade), indexed by whether the student understands the material, then by whether the course is difficult.
_GRADE = np.array(
    [[[0.15, 0.45, 0.3, 0.1], [0.4, 0.45, 0.13, 0.02]], [[0.01, 0.04, 0.15, 0.8], [0.02, 0.13, 0.4, 0.45]]]
)
# P(understands), indexed by how many of these hold: the student is smart, works hard, and has a good teacher.
_UNDERSTANDS = np.array([0.05, 0.3, 0.75, 0.95])


def generate(path: str | Path, students: int = 36, seen: float = 0.85, seed: int = 0) -> Path:
    """Write a new database to `path`, and return the path. Each student takes four of five courses.

    The grade in `databases` is NULL for every second student, starting with `jane`. `seen` is the fraction of the other
    grades that are not NULL.
    """
    check_counts(1, students=students)
    check_counts(0, seed=seed)
    check_fractions(seen=seen)
    rng = np.random.default_rng(seed)
    student_names = generate_names(_STUDENTS, students)
    registration_count = students * _COURSES_PER_STUDENT
    student = np.arange(students).repeat(_COURSES_PER_STUDENT)
    course = (student + np.tile(np.arange(_COURSES_PER_STUDENT), students)) % len(_COURSES)

    good_teacher = sample_bernoulli(rng, 0.7, len(_PROFESSORS))[_PROFESSOR_OF_COURSE]
    difficult = sample_bernoulli(rng, 0.4, len(_COURSES))
    smart, hard_working = sample_bernoulli(rng, 0.4, students), sample_bernoulli(rng, 0.6, students)
    advantages = np.sum([smart[student], hard_working[student], good_teacher[course]], axis=0)
    understands = sample_bernoulli(rng, _UNDERSTANDS[advantages], registration_count)
    distributions = _GRADE[understands.astype(int), difficult[course].astype(int)]
    is_pending = (_COURSES[course] == "databases") & (student % 2 == 0)
    grades = sample_categorical(
        rng, _GRADES, distributions, sample_bernoulli(rng, seen, registration_count) & ~is_pending
    )

    return write_database(
        path,
        format_provenance("university", students=students, seen=seen, seed=seed),
        GeneratedTable("CREATE TABLE professor (id TEXT PRIMARY KEY)", {"id": _PROFESSORS}),
        GeneratedTable("CREATE TABLE course (id TEXT PRIMARY KEY)", {"id": _COURSES}),
        GeneratedTable(
            "CREATE TABLE student (id TEXT PRIMARY KEY, year INT NOT NULL)",
            {"id": student_names, "year": 1 + np.arange(students) % 3},
        ),
        GeneratedTable(
            """CREATE TABLE registration (
                student_id TEXT REFERENCES student, course_id TEXT REFERENCES course,
                professor_id TEXT NOT NULL REFERENCES professor, tutored BOOLEAN NOT NULL, grade TEXT,
                PRIMARY KEY (student_id, course_id))""",
            {
                "student_id": student_names[student],
                "course_id": _COURSES[course],
                "professor_id": _PROFESSORS[_PROFESSOR_OF_COURSE[course]],
                "tutored": np.zeros(registration_count, bool),
                "grade": grades,
            },
        ),
        GeneratedTable(
            """CREATE TABLE resit (
                student_id TEXT, course_id TEXT, PRIMARY KEY (student_id, course_id),
                FOREIGN KEY (student_id, course_id) REFERENCES registration (student_id, course_id))""",
            {"student_id": student_names[:0], "course_id": _COURSES[:0]},
        ),
    )
