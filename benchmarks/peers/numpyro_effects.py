"""NumPyro's NUTS on a logit with crossed rater and item effects and known parameters."""

import importlib
import json
import time

import duckdb
import numpy as np
import pandas as pd

from benchmarks.clock import Clock
from benchmarks.isolated import call_isolated
from benchmarks.workload import Answers, Job

WARMUP_COUNT, DRAW_COUNT, TINY_COUNT = 150, 400, 10
# The effective sample size at which the half-width of a mean's 95% interval is 0.05 sd, prmdb's default tolerance.
REQUIRED_SAMPLE_SIZE = (1.96 / 0.05) ** 2


def run_numpyro(job: Job, clock: Clock) -> Answers | None:
    seconds, note, answers = call_isolated("numpyro", sample_effects, job)
    clock.set_estimate(seconds, note)
    return None if job.config.tiny else answers


def sample_effects(job: Job) -> tuple[float, str, Answers]:
    """Time one short chain, and scale its draws to `REQUIRED_SAMPLE_SIZE`. JAX's compilation is not timed."""
    jax, numpyro = (importlib.import_module(name) for name in ("jax", "numpyro"))
    parameters = json.loads(job.model.read_text(encoding="utf-8"))["parameters"]
    ratings = duckdb.read_parquet(str(job.db)).df()
    raters, items = (pd.factorize(ratings[column], sort=True)[0] for column in ("s", "d"))
    offsets = parameters["intercept"] + parameters["slope"] * ratings.service.to_numpy()
    prior_sds = np.repeat([parameters["rater_sd"], parameters["item_sd"]], [raters.max() + 1, items.max() + 1])

    def define_model() -> None:
        effects = numpyro.sample("effects", numpyro.distributions.Normal(0, prior_sds))
        logits = offsets + effects[raters] + effects[raters.max() + 1 + items]
        numpyro.sample("y", numpyro.distributions.BernoulliLogits(logits), obs=ratings.y.to_numpy(int))

    warmup_count, draw_count = (TINY_COUNT, TINY_COUNT) if job.config.tiny else (WARMUP_COUNT, DRAW_COUNT)
    kernel = numpyro.infer.NUTS(define_model)
    state = kernel.init(jax.random.key(job.config.seed), warmup_count, None, (), {})
    advance_chain = jax.jit(lambda state: kernel.sample(state, (), {}))
    jax.block_until_ready(advance_chain(advance_chain(state)))
    times, points = [], []
    for _ in range(warmup_count + draw_count):
        times.append(time.perf_counter())
        state = advance_chain(state)
        points.append(np.asarray(state.z["effects"]))
    warmup_seconds, draw_seconds = times[warmup_count] - times[0], time.perf_counter() - times[warmup_count]
    draws = np.array(points[warmup_count:], float)
    sample_sizes = numpyro.diagnostics.effective_sample_size(draws[None])
    seconds = warmup_seconds + draw_seconds * REQUIRED_SAMPLE_SIZE / sample_sizes.min()
    note = (
        f"{warmup_seconds:.1f} s of warm-up, and scaled up from {draw_count} draws in {draw_seconds:.1f} s, whose "
        f"effective sample size is at least {sample_sizes.min():.0f}, with a median of {np.median(sample_sizes):.0f}"
    )
    sds = draws.std(axis=0)
    error = 1.96 * float((sds / np.sqrt(sample_sizes)).max())
    return seconds, note, Answers({"means": draws.mean(axis=0), "sds": sds}, error)
