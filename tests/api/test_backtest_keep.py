import math

import pandas as pd
import pytest

import prmdb

VISITS = """
classes:
  Visit:
    table: visit
    attributes:
      vet: {p: 0.5}
      reminded: {p: CASE WHEN vet THEN 0.6 ELSE 0.4 END}
      came: {p: CASE WHEN reminded THEN 0.9 ELSE 0.2 END}
      missed: {value: NOT came}
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "visits.yaml").write_text(VISITS)
    visits = pd.DataFrame({"day": [1, 2, 2], "vet": True, "reminded": [True, True, False], "came": [True, True, False]})
    return prmdb.open(tmp_path / "visits.yaml", db={"visit": visits})


def test_kept_attribute_is_evidence_for_forecast(model):
    without_keep, with_keep = (model.backtest("Visit.came", by="day", keep=keep) for keep in ((), "Visit.reminded"))
    assert without_keep.log_loss[0] == pytest.approx(-math.log(0.55 * 0.45) / 2)
    assert "Visit.reminded, Visit.vet. Name with `keep`" in without_keep.attrs["notes"][0]
    assert with_keep.log_loss[0] == pytest.approx(-math.log(0.9 * 0.8) / 2)
    assert with_keep.attrs["notes"] == []


def test_model_default_applies_unless_keep_is_given(model, tmp_path):
    def backtest_with_default(default, **keywords):
        (tmp_path / "default.yaml").write_text(f"{VISITS}backtest: {{keep: {default}}}")
        return prmdb.open(tmp_path / "default.yaml", db=model._project.db).backtest("Visit.came", by="day", **keywords)

    for default in ("Visit.*", "[Visit.came, Visit.missed, Visit.reminded, Visit.vet]"):
        scores = backtest_with_default(default)
        assert scores.log_loss[0] == pytest.approx(-math.log(0.9 * 0.8) / 2)
        assert "`backtest`: Visit.reminded, Visit.vet. If" in scores.attrs["notes"][0]
    assert backtest_with_default("Visit.*", keep="Visit.vet").log_loss[0] == pytest.approx(-math.log(0.62 * 0.38) / 2)
    with pytest.raises(prmdb.ModelError, match=r"default.yaml:10.*there is no class Vist"):
        backtest_with_default("Vist.*")


def test_starter_model_is_backtested_with_its_predictors(tmp_path):
    tables = {"visit": pd.DataFrame({"id": range(40), "reminded": [True, False] * 20, "came": [True, False] * 20})}
    prmdb.init(tables, out=tmp_path / "starter.yaml")
    scores = prmdb.open(tmp_path / "starter.yaml", db=tables).backtest("Visit.came", by="id >= 30").iloc[-1]
    assert scores.log_loss < scores.baseline_log_loss / 2


@pytest.mark.parametrize(
    ("target", "keep", "problem"),
    [("came", "Visit.came", "to be forecast"), ("missed", "Visit.came", "to be forecast"), ("came", "1", "attribute")],
)
def test_keep_rejects_target_and_non_attribute(model, target, keep, problem):
    with pytest.raises(prmdb.QuestionError, match=problem):
        model.backtest(f"Visit.{target}", keep=keep)
