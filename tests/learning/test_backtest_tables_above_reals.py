"""`backtest` of a model in which a `parents` table is the parent of a real, as in many models from `init`."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import prmdb

MODEL = """
backtest: {keep: [Bird.*]}
classes:
  Bird:
    table: bird
    attributes:
      adult: {parents: []}
      ringed: {parents: [adult]}
      mass: {type: real, regression: [adult]}
"""


def test_forecasts_follow_bayes_rule_on_the_training_rows():
    rng = np.random.default_rng(0)
    bird = pd.DataFrame({"id": range(400), "adult": rng.random(400) < 0.3})
    bird["ringed"] = rng.random(400) < np.where(bird.adult, 0.8, 0.3)
    # The held-out rows differ from the training rows, so a fit that read them would score differently.
    bird["mass"] = 10 + np.where(bird.id < 300, 2, 0.5) * bird.adult + rng.normal(size=400)
    scores = prmdb.from_yaml(MODEL, db={"bird": bird}).backtest("Bird.adult", by="id // 300", from_="1")
    training, test = bird[:300], bird[300:]
    sd = (training.mass - training.groupby("adult").mass.transform("mean")).std()
    log_joints = [
        np.log(len(rows))
        + stats.bernoulli.logpmf(test.ringed, rows.ringed.mean())
        + stats.norm.logpdf(test.mass, rows.mass.mean(), sd)
        for _, rows in training.groupby("adult")
    ]
    losses = special.logsumexp(log_joints, axis=0) - np.where(test.adult, log_joints[1], log_joints[0])
    assert scores.log_loss.iloc[-1] == pytest.approx(losses.mean(), rel=0.03)
