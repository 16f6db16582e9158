"""Stepwise selection of regression terms, on arrays with known structure."""

import numpy as np
import pytest

from oracle.runner import get_seeds
from prmdb.learning.regression.families import Family
from prmdb.learning.structure.selection import select_terms


def generate_noise_columns(generator, row_count, count):
    columns = []
    for index in range(count):
        numbers = generator.lognormal(size=row_count)
        with_nulls = np.where(generator.random(row_count) < 0.3, np.nan, numbers)
        columns.append([numbers, with_nulls, generator.integers(2 + index * 2, size=row_count)][index % 3])
    return columns


def draw_booleans(generator, log_odds):
    return (generator.logistic(size=len(log_odds)) < log_odds).astype(int)


def list_terms(selection):
    return [term.columns for term in selection.terms]


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(2))
@pytest.mark.parametrize("state_count", [2, 4, None])
def test_noise_gets_no_term(state_count, seed):
    generator = np.random.default_rng(seed)
    outcomes = generator.integers(state_count, size=400) if state_count else generator.standard_t(3, 400)
    selection = select_terms(generate_noise_columns(generator, 400, 60), outcomes, Family(state_count))
    assert selection.terms == ()
    assert selection.loss == selection.baseline_loss


def test_interaction_without_main_effects_is_found():
    generator = np.random.default_rng(0)
    number, flag = generator.normal(size=800), generator.integers(2, size=800)
    outcomes = draw_booleans(generator, 2 * number * (2 * flag - 1))
    columns = [number, flag, *generate_noise_columns(generator, 800, 6)]
    assert list_terms(select_terms(columns, outcomes, Family(2))) == [(0, 1)]
    assert list_terms(select_terms(columns, outcomes, Family(2), with_interactions=False)) == []


def test_proxy_is_removed_once_its_sources_are_selected():
    generator = np.random.default_rng(0)
    first, second, proxy_noise, noise = generator.normal(size=(4, 1_000))
    outcomes = first + second + 0.3 * noise
    selection = select_terms([first + second + 0.7 * proxy_noise, first, second], outcomes, Family(None))
    assert sorted(list_terms(selection)) == [(1,), (2,)]
    assert selection.loss == pytest.approx(np.log(0.3 * np.sqrt(2 * np.pi * np.e)), abs=0.05)
    assert sum(term.gain for term in selection.terms) == pytest.approx(selection.baseline_loss - selection.loss)


def test_column_that_nearly_repeats_a_selected_one_is_found():
    generator = np.random.default_rng(0)
    shared, difference, noise = generator.normal(size=(3, 1_000))
    columns = [shared, shared + 0.1 * difference, *generate_noise_columns(generator, 1_000, 20)]
    selection = select_terms(columns, 2 * shared + 0.5 * difference + noise, Family(None))
    assert sorted(list_terms(selection)) == [(0,), (1,)]


def test_frequencies_count_as_rows():
    levels, outcomes = np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])
    assert list_terms(select_terms([levels], outcomes, Family(2), np.array([9.0, 1, 2, 8]) * 50)) == [(0,)]
    assert list_terms(select_terms([levels], outcomes, Family(2), np.array([9.0, 1, 9, 1]) * 50)) == []


def test_cheaper_of_two_equivalent_columns_is_selected():
    generator = np.random.default_rng(0)
    number = generator.normal(size=300)
    outcomes = draw_booleans(generator, 2 * number)
    assert list_terms(select_terms([4 * number, number], outcomes, Family(2), costs=[1, 0])) == [(1,)]
