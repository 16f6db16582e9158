# Games between two sides, such as tennis or chess. Each player has a hidden strength, which drifts as time passes, and
# the log odds of a win follow from the gap between the two. `result` is that of `player`, and NULL for a game to come.
#
#   prmdb learn matches.yaml --out fitted.yaml
#   prmdb query fitted.yaml Player.strength --top 10
#   prmdb query fitted.yaml Game.result --where "result IS NULL" --with date --with player --with opponent
#   prmdb backtest matches.yaml --target Game.result --by "year(date)"

parameters:                           # all on the scale of log odds
  advantage: 0.0                      # of being `player` rather than `opponent`, such as the first move
  draw_width: 0.5                     # the larger it is, the more games are drawn
  spread: 0.8                         # the sd of the strengths of the first players, the founders
  drift: 0.25                         # the sd of a strength's change in a year
  newcomer: 0.0                       # the mean strength of a player who joins later

classes:
  MatchesInput:                       # the only class that reads your table; a strength is constant within a `period`
    sql: |
      SELECT date, player, opponent, result, false AS neutral, time_bucket(INTERVAL 6 MONTH, date) AS period
      FROM results

  Game:
    sql: SELECT row AS id, * EXCLUDE (row) FROM MatchesInput
    references:
      player_form: {to: Form, via: [player, period], inverse: games_as_player}
      opponent_form: {to: Form, via: [opponent, period], inverse: games_as_opponent}
    attributes:
      result:
        states: [loss, draw, win]
        p:
          ordered_logit: player_form.strength - opponent_form.strength + CASE WHEN neutral THEN 0 ELSE advantage END
          cuts: [-draw_width, draw_width]

  Form:                               # a player in one period, `years` after the last in which they played
    sql: |
      SELECT *, (period - last_period) / 365.25 AS years,
             first_date < quantile_disc(first_date, 0.1) FILTER (last_period IS NULL) OVER () + 180 AS is_founder
      FROM (SELECT name, period, min(date) AS first_date, lag(period) OVER (PARTITION BY name ORDER BY period) AS last_period
            FROM (SELECT unnest([player, opponent]) AS name, date, period FROM MatchesInput) GROUP BY name, period)
    key: [name, period]
    references:
      previous: {to: Form, via: [name, last_period], inverse: next, fill: none}
    attributes:
      strength:                       # a random walk
        p:
          - years > 0: {normal: previous.strength, sd: drift * sqrt(years)}
          - is_founder: {normal: 0, sd: spread}
          - else: {normal: newcomer, sd: spread}

  Player:                             # each player who played in the last two years, in their latest period
    sql: |
      SELECT name AS id, max(period) AS period, max(date) AS last_date
      FROM (SELECT unnest([player, opponent]) AS name, date, period FROM MatchesInput)
      GROUP BY name QUALIFY last_date > max(last_date) OVER () - 730
    references:
      latest: {to: Form, via: [id, period]}
    attributes:
      strength:                       # relative to the average of these players
        value: latest.strength - avg(Player.latest.strength)
