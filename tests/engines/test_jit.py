from typing import NamedTuple

import numba
import numpy as np
import pytest
from numba.core import event

from prmdb.engines.jit.decorators import jit_entry_point, jit_inline, jit_subroutine
from prmdb.engines.jit.random_numbers import draw_uniform, get_random_source
from prmdb.engines.jit.structs import Struct


class Segments(NamedTuple):
    offsets: np.ndarray
    values: np.ndarray


class Job(NamedTuple):
    scale: int
    segments: Segments
    is_used: np.ndarray
    totals: np.ndarray


@jit_inline
def sum_values(values):
    total = 0
    for value in values:
        total += value
    return total


@jit_subroutine
def sum_segments(job):
    offsets, values = job.segments.offsets, job.segments.values
    for index in range(len(job.is_used)):
        if job.is_used[index]:
            job.totals[index] = job.scale * sum_values(values[offsets[index] : offsets[index + 1]])
    return sum_values(values[1:]) - sum_values(values[:1])


@numba.njit
def run_job(job):
    return sum_segments(job)


def create_job(totals):
    segments = Segments(np.array([0, 2, 2, 3, 5], np.uint64), np.array([2**32 - 1, 1, 7, 3, 4], np.uint32))
    return Job(-2, segments, np.array([True, True, False, True]), totals)


def test_compiled_code_reads_and_writes_nested_struct():
    totals = np.ones((2, 2))
    assert run_job(Struct(create_job(totals))) == 15 - (2**32 - 1)
    assert totals.tolist() == [[-(2**33), 0], [1, -14]]


def test_struct_type_depends_on_dtypes_but_not_on_sizes():
    small, large, narrow = (
        numba.typeof(Struct(create_job(totals))) for totals in (np.ones(4), np.ones((3, 3)), np.ones(4, np.int32))
    )
    assert small == large != narrow


def test_strided_array_is_copied_only_if_read_only():
    job = create_job(np.ones(4))._replace(is_used=np.array([False, True] * 4)[::2])
    with pytest.raises(ValueError, match="copy"):
        Struct(job)
    run_job(Struct(job, is_read_only=True))
    assert job.totals.tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("index", [-1, 5])
def test_bounds_check_rejects_index_outside_span(monkeypatch, index):
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", True)
    get_value, segments = numba.njit(lambda segments, index: segments.values[index]), Struct(create_job(None).segments)
    assert get_value(segments, 4) == 4
    with pytest.raises(IndexError):
        get_value(segments, index)


def test_draw_uniform_advances_generator_as_numpy_does():
    generator, draw = np.random.default_rng(7), numba.njit(lambda source: draw_uniform(source))
    source = Struct(get_random_source(generator))
    assert [draw(source), generator.random(), draw(source)] == np.random.default_rng(7).random(3).tolist()


def test_subroutine_is_compiled_once_for_literal_and_variable_arguments():
    @jit_subroutine
    def increment(value):
        return value + 1

    with event.install_recorder("numba:run_pass") as recorder:
        assert numba.njit(lambda value: increment(1) * increment(value))(4) == 10
    passes = [record.data for _, record in recorder.buffer if record.is_start]
    assert (
        sum(data["name"].startswith("native_lowering [") and data["qualname"].endswith(".increment") for data in passes)
        == 1
    )


def test_entry_point_runs_without_writable_cache_directory(monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def double(value):
        return 2 * value

    with pytest.raises(RuntimeError):
        numba.njit(double, cache=True)
    assert jit_entry_point(double)(21) == 42
