"""Helpers shared by the generators: argument validation, key columns and random sampling."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
import pandas as pd

from prmdb.errors import QuestionError


def check_counts(minimum: int, **counts: int) -> None:
    """Raise `QuestionError` unless each of `counts` is an integer of at least `minimum`."""
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < minimum:
            raise QuestionError(name, f"expected an integer of at least {minimum}, got {count!r}")


def check_fractions(**fractions: float) -> None:
    """Raise `QuestionError` unless each of `fractions` is between 0 and 1."""
    for name, fraction in fractions.items():
        if not 0 <= fraction <= 1:
            raise QuestionError(name, f"expected a fraction from 0 to 1, got {fraction!r}")


def generate_ids(count: int) -> np.ndarray:
    return np.arange(1, count + 1, dtype=np.int32)


def generate_names(words: str, count: int) -> np.ndarray:
    """Return `count` unique names: the `words`, then the same words with the suffix 2, then with 3, and so on."""
    base_names = words.split()
    cycles, indices = np.divmod(np.arange(count), len(base_names))
    return np.strings.add(np.array(base_names)[indices], np.where(cycles > 0, (cycles + 1).astype(str), ""))


def sample_bernoulli(rng: np.random.Generator, probability: float | np.ndarray, count: int) -> np.ndarray:
    return rng.random(count) < probability


def sample_categorical(
    rng: np.random.Generator, states: Sequence[str], distributions: np.ndarray, is_observed: np.ndarray
) -> pd.Categorical[str]:
    """Sample one of `states` from each row of `distributions`. The result is NULL where `is_observed` is false."""
    thresholds = distributions.cumsum(axis=1)[:, :-1]
    codes = (rng.random((len(distributions), 1)) >= thresholds).sum(axis=1)
    return pd.Categorical.from_codes(np.where(is_observed, codes, -1), pd.Index(states))
