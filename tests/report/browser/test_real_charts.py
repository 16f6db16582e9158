"""The charts of real-valued attributes over time and in backtests."""

import numpy as np
import pytest

from report.browser.page_driver import wait_until
from report.school import write_and_open_model

LEAGUE = """
parameters: {noise: 0.5}
classes:
  Form:
    sql: |
      SELECT 'Team ' || t AS team, make_date(2000 + y, 1, 1) AS start, t, y, round(t + sin(y + t), 1) AS score,
             CASE WHEN y > 0 THEN make_date(1999 + y, 1, 1) END AS last_start
      FROM range(40) teams(t), range(12) years(y) WHERE t < 39 OR y < 4
    key: [team, start]
    references:
      previous: {to: Form, via: [team, last_start], fill: none}
    attributes:
      strength:
        p:
          - y > 0: {normal: previous.strength, sd: 0.3}
          - else: {normal: 0, sd: 1}
      score: {p: {normal: strength, sd: noise}}
"""
MEASUREMENTS = """
classes:
  T:
    sql: SELECT i AS id, i / 10 AS x, CASE WHEN i > 0 THEN i / 10 + sin(i) END AS y FROM range(30) t(i)
    attributes:
      y: {p: {normal: x, sd: 1}}
      is_high: {value: y > 1}
"""


@pytest.fixture(scope="module")
def league(tmp_path_factory):
    """The path of the league's report, and the posterior of each strength."""
    directory = tmp_path_factory.mktemp("league")
    model = write_and_open_model(directory, LEAGUE)
    model.report(directory / "r.html")
    return directory / "r.html", model.query("Form.strength", with_=["team", "y"])


def test_timeline_shows_the_selected_series(open_page, league):
    path, strengths = league
    page = open_page(path)
    leaders = strengths[strengths["y"] == 11].nlargest(4, "mean")["team"]
    assert page.get_texts(".timeline .tabs button") == [f"{team}×" for team in leaders]
    page.set_value(".timeline [type=search]", "team 2")
    wait_until(lambda: page.count_elements(".timeline .band") == 5)
    last = strengths[strengths["team"] == "Team 2"].nlargest(1, "y").iloc[0]
    cells = page.get_texts(".timeline tr:last-child td")
    assert cells == ["Team 2", "2011-01-01", f"{last['mean']:.2f}", f"{last['lower']:.2f} to {last['upper']:.2f}"]
    page.click_element(".timeline .tabs button")
    wait_until(lambda: page.count_elements(".timeline .band") == 4)
    remaining_chips = page.get_texts(".timeline .tabs button")
    open_page(path, fragment=page.get_fragment())
    assert page.get_texts(".timeline .tabs button") == remaining_chips


def test_backtest_of_a_real_plots_outcomes_against_forecasts(open_page, open_model, tmp_path):
    open_model(MEASUREMENTS).report(tmp_path / "r.html", backtest="T.y")
    page = open_page(tmp_path / "r.html")
    rmse = np.sqrt(np.mean(np.sin(np.arange(1, 30)) ** 2))
    assert f"RMSE {rmse:.4g}, with 100.0%" in page.get_text(".forecasts h3")
    assert page.count_elements(".forecasts .dot") == 29
    assert page.get_texts(".scores th")[2:4] == ["RMSE", "coverage"]
