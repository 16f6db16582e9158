# Games with many points a side, such as basketball. Each team has a hidden strength, which drifts as time passes, and the
# home side's margin is normal around the gap between the two strengths. A game still to be played has NULL points.
#
#   prmdb learn margins.yaml --out fitted.yaml
#   prmdb query fitted.yaml Team.strength --top 10
#   prmdb query fitted.yaml Game.home_win --where "margin IS NULL" --with date --with home --with away
#   prmdb backtest margins.yaml --target Game.home_win --by "year(date)"

parameters:
  home_advantage: 2.5                 # in points
  spread: 4.5                         # the sd of the strengths, in points
  memory: 2.5                         # the years in which a strength is expected to shrink by a factor of e
  noise: 12                           # the sd of a margin around its mean, in points

classes:
  MarginsInput:                       # the only class that reads your table; a strength is constant within a `period`
    sql: |
      SELECT date, home, away, home_points, away_points, false AS neutral, time_bucket(INTERVAL 1 MONTH, date) AS period
      FROM results

  Game:
    sql: SELECT row AS id, * EXCLUDE (row), home_points - away_points AS margin FROM MarginsInput
    references:
      host: {to: Form, via: [home, period], inverse: home_games}
      guest: {to: Form, via: [away, period], inverse: away_games}
    attributes:
      margin:
        p:
          normal: host.strength - guest.strength + CASE WHEN neutral THEN 0 ELSE home_advantage END
          sd: noise
      result:
        states: [away, home]
        value: CASE WHEN margin > 0 THEN 'home' ELSE 'away' END
      home_win: {value: result = 'home'}

  Form:                               # a team in one period, `years` after the last in which it played
    sql: |
      SELECT team, period, lag(period) OVER (PARTITION BY team ORDER BY period) AS last_period,
             (period - last_period) / 365.25 AS years
      FROM (SELECT DISTINCT unnest([home, away]) AS team, period FROM MarginsInput)
    key: [team, period]
    references:
      previous: {to: Form, via: [team, last_period], inverse: next, fill: none}
    attributes:
      strength:                       # the expected margin against an average team; it drifts, and reverts to 0
        p:
          - years > 0: {normal: previous.strength * exp(-years / memory), sd: spread * sqrt(1 - exp(-2 * years / memory))}
          - else: {normal: 0, sd: spread}

  Team:                               # each team that played in the last two years, in its latest period
    sql: |
      SELECT team AS id, max(period) AS period, max(date) AS last_date
      FROM (SELECT unnest([home, away]) AS team, date, period FROM MarginsInput)
      GROUP BY team QUALIFY last_date > max(last_date) OVER () - 730
    references:
      latest: {to: Form, via: [id, period]}
    attributes:
      strength: {value: latest.strength}
