"""Benchmark jobs on the generated databases of `prmdb_datasets`."""

import prmdb_datasets
from benchmarks.workload import Job, JobConfig


def prepare_grades(setting: JobConfig, student_count: int) -> Job:
    path = setting.directory / "grades.duckdb"
    prmdb_datasets.grades.generate(path, 20 if setting.tiny else student_count, registrations=10, seed=setting.seed)
    return Job(setting, prmdb_datasets.grades.MODEL, path)


def prepare_printers(
    setting: JobConfig,
    room_count: int,
    printer_count: int = 10,
    computer_count: int = 40,
    observed_fraction: float = 0.1,
) -> Job:
    path = setting.directory / "printers.duckdb"
    prmdb_datasets.printers.generate(
        path, 2 if setting.tiny else room_count, printer_count, computer_count, observed_fraction, setting.seed
    )
    return Job(setting, prmdb_datasets.printers.MODEL, path)


def prepare_university(setting: JobConfig) -> Job:
    path = setting.directory / "university.duckdb"
    prmdb_datasets.university.generate(path, seed=setting.seed)
    return Job(setting, prmdb_datasets.university.MODEL, path)
