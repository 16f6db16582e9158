"""mixed-insteval and mixed-million: maximum likelihood for a covariate with crossed rater and item effects.

Both sides read one Parquet file and start from their default values. prmdb runs `learn`, which also computes standard
errors and writes the model. GPBoost fits with its default options. The coefficients and the standard deviations must
agree, and on InstEval's ratings must also be lme4's.

mixed-effects: the mean and the sd of every effect of the logit on InstEval, at its fitted parameters and to the default
tolerance. NumPyro runs one short chain of NUTS, and is charged for the draws that its effective sample size asks for.
"""

import json
from functools import partial

import numpy as np
import pandas as pd

from benchmarks import prmdb_side
from benchmarks.clock import Clock
from benchmarks.peers import numpyro_effects
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload, require_speedup

INSTEVAL, REFERENCE = "data/insteval/InstEval.csv", "reference/lme4.csv"
ROW_COUNT, RATER_COUNT, ITEM_COUNT, TINY_ROW_COUNT = 1_000_000, 50_000, 5_000, 4_000
# The optimizers stop within this distance of the maximum, which is about 1% of the standard deviations.
VALUE_ERROR = 0.004
SCORE = "intercept + slope * service + rater.effect + item.effect"
LOGIT_PARAMETERS = {"intercept": -0.16, "slope": -0.136, "rater_sd": 0.476, "item_sd": 0.796}


def _write_job(config: JobConfig, ratings: pd.DataFrame, is_logit: bool) -> Job:
    ratings = ratings.assign(y=ratings.y >= 4) if is_logit else ratings
    ratings.reset_index(names="id").to_parquet(config.directory / "ratings.parquet")
    classes: dict[str, object] = {
        name: {
            "sql": f"SELECT DISTINCT {column} AS id FROM ratings",
            "attributes": {"effect": {"p": {"normal": 0, "sd": f"{name.lower()}_sd"}}},
        }
        for name, column in (("Rater", "s"), ("Item", "d"))
    }
    classes["Rating"] = {
        "table": "ratings",
        "references": {"rater": {"to": "Rater", "via": "s"}, "item": {"to": "Item", "via": "d"}},
        "attributes": {"y": {"p": {"logit": SCORE} if is_logit else {"normal": SCORE, "sd": "noise"}}},
    }
    parameters = {"intercept": 0, "slope": 0, "rater_sd": 1, "item_sd": 1} | ({} if is_logit else {"noise": 1})
    model_path = config.directory / "model.yaml"
    model_path.write_text(json.dumps({"parameters": parameters, "classes": classes}, indent=1), encoding="utf-8")
    return Job(config, model_path, config.directory / "ratings.parquet")


def _generate_ratings(config: JobConfig) -> pd.DataFrame:
    generator, row_count = np.random.default_rng(config.seed), TINY_ROW_COUNT if config.tiny else ROW_COUNT
    rater_count, item_count = (count * row_count // ROW_COUNT for count in (RATER_COUNT, ITEM_COUNT))
    raters, items, service = (generator.integers(count, size=row_count) for count in (rater_count, item_count, 2))
    effects = generator.normal(0, 0.33, rater_count)[raters] + generator.normal(0, 0.5, item_count)[items]
    y = generator.normal(3.3 - 0.1 * service + effects, 1.2)
    return pd.DataFrame({"s": raters, "d": items, "service": service, "y": y})


def prepare_insteval(config: JobConfig, is_logit: bool) -> Job:
    path = config.data_directory / INSTEVAL
    ratings = _generate_ratings(config) if config.tiny else pd.read_csv(path, usecols=["s", "d", "service", "y"])
    return _write_job(config, ratings, is_logit)


def prepare_million(config: JobConfig) -> Job:
    return _write_job(config, _generate_ratings(config), is_logit=False)


def prepare_effects(config: JobConfig) -> Job:
    job = prepare_insteval(config, is_logit=True)
    model = json.loads(job.model.read_text(encoding="utf-8")) | {"parameters": LOGIT_PARAMETERS}
    job.model.write_text(json.dumps(model, indent=1), encoding="utf-8")
    return job


def run_query(job: Job, clock: Clock) -> Answers:
    with clock.measure_run():
        effects = prmdb_side.open_model(job).query("Rater.effect", "Item.effect", seed=job.config.seed)
    return Answers({"means": effects["mean"].to_numpy(), "sds": effects.sd.to_numpy()}, effects.error.max())


def run_learn(job: Job, clock: Clock) -> Answers:
    with clock.measure_run():
        fitted = prmdb_side.open_model(job).learn(job.get_temp_path("fitted.yaml"))
    return Answers({"values": fitted.value.to_numpy()}, VALUE_ERROR)


def run_gpboost(job: Job, clock: Clock) -> Answers | None:
    import gpboost  # type: ignore[import-untyped]

    with clock.measure_run():
        ratings = pd.read_parquet(job.db)
        is_logit = ratings.y.dtype == bool
        model = gpboost.GPModel(
            group_data=ratings[["s", "d"]].to_numpy(), likelihood="bernoulli_logit" if is_logit else "gaussian"
        )
        model.fit(y=ratings.y.to_numpy(float), X=np.c_[np.ones(len(ratings)), ratings.service])
    # GPBoost lists the residual variance first.
    sds = np.roll(np.sqrt(model.get_cov_pars().to_numpy()[0]), 0 if is_logit else -1)
    values = np.concatenate([model.get_coef().to_numpy()[0], sds])
    return None if job.config.tiny else Answers({"values": values}, VALUE_ERROR)


def read_lme4_values(job: Job) -> Answers | None:
    reference = pd.read_csv(job.config.data_directory / REFERENCE).query("model == 'insteval_normal'")
    return None if job.config.tiny else Answers({"values": reference.value.to_numpy()})


PRMDB, GPBOOST = Side("prmdb", run_learn), Side("GPBoost", run_gpboost)
NUMPYRO = Side("NumPyro, scaled up", numpyro_effects.run_numpyro, slow=True, isolated_peer="numpyro")
WORKLOADS = [
    *(
        Workload(
            24,
            "mixed-insteval",
            partial(prepare_insteval, is_logit=size == "logit"),
            (Comparison(side, GPBOOST, require_speedup(2)),),
            size,
            required_files=(INSTEVAL, REFERENCE),
        )
        for size, side in (("normal", PRMDB._replace(compute_expected=read_lme4_values)), ("logit", PRMDB))
    ),
    Workload(25, "mixed-million", prepare_million, (Comparison(PRMDB, GPBOOST, require_speedup(4)),), max_seeds=1),
    Workload(
        26,
        "mixed-effects",
        prepare_effects,
        (Comparison(Side("prmdb", run_query), NUMPYRO, require_speedup(10)),),
        required_files=(INSTEVAL,),
        max_seeds=1,
    ),
]
