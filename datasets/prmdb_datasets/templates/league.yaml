# A league, or any games with a few goals a side. Each team has a hidden strength, which drifts as time passes, and each
# side's goals are a Poisson count that follows from the two strengths. A game still to be played has NULL goals.
#
#   prmdb learn league.yaml --out fitted.yaml
#   prmdb query fitted.yaml Team.strength --top 10
#   prmdb query fitted.yaml Game.result --where "home_goals IS NULL" --with date --with home --with away
#   prmdb backtest league.yaml --target Game.result --by "year(date)"

parameters:                           # all on the scale of log goals
  base: 0.3                           # each side's goals between average teams, in the first period
  home_advantage: 0.25                # the gap that playing at home makes, in the first period
  spread: 0.2                         # the sd of the strengths of the first teams, the founders
  drift: 0.07                         # the sd of a strength's change in a year
  newcomer: -0.15                     # the mean strength of a team that joins later
  newcomer_spread: 0.2
  openness_spread: 0.1

classes:
  LeagueInput:                        # the only class that reads your table; a strength is constant within a `period`
    sql: |
      SELECT date, home, away, home_goals, away_goals, false AS neutral, time_bucket(INTERVAL 6 MONTH, date) AS period
      FROM results

  Game:
    sql: SELECT row AS id, * EXCLUDE (row) FROM LeagueInput
    references:
      host: {to: Form, via: [home, period], inverse: home_games}
      guest: {to: Form, via: [away, period], inverse: away_games}
      era: {to: Era, via: period, inverse: games}
    attributes:
      edge:                           # what favours the home side, apart from the teams
        value: CASE WHEN neutral THEN 0 ELSE era.advantage END
      home_goals:
        states: {from: 0, to: 9}      # the last state stands for that many or more
        p: {poisson: exp(era.scoring + edge / 2 + host.attack - guest.defence)}
      away_goals:
        states: {from: 0, to: 9}
        p: {poisson: exp(era.scoring - edge / 2 + guest.attack - host.defence)}
      result:
        states: [away, draw, home]
        value: CASE WHEN home_goals > away_goals THEN 'home' WHEN home_goals < away_goals THEN 'away' ELSE 'draw' END

  Form:                               # a team in one period, `years` after the last in which it played
    sql: |
      SELECT *, (period - last_period) / 365.25 AS years,
             first_date < quantile_disc(first_date, 0.1) FILTER (last_period IS NULL) OVER () + 180 AS is_founder
      FROM (SELECT team, period, min(date) AS first_date, lag(period) OVER (PARTITION BY team ORDER BY period) AS last_period
            FROM (SELECT unnest([home, away]) AS team, date, period FROM LeagueInput) GROUP BY team, period)
    key: [team, period]
    references:
      previous: {to: Form, via: [team, last_period], inverse: next, fill: none}
    attributes:
      strength:                       # a random walk
        p:
          - years > 0: {normal: previous.strength, sd: drift * sqrt(years)}
          - is_founder: {normal: 0, sd: spread}
          - else: {normal: newcomer, sd: newcomer_spread}
      openness:                       # more goals at both ends; it reverts to 0 over about 5 years
        p:
          - years > 0: {normal: previous.openness * exp(-years / 5), sd: openness_spread * sqrt(1 - exp(-2 * years / 5))}
          - else: {normal: 0, sd: openness_spread}
      attack: {value: strength + openness}
      defence: {value: strength - openness}

  Team:                               # each team that played in the last two years, in its latest period
    sql: |
      SELECT team AS id, max(period) AS period, max(date) AS last_date
      FROM (SELECT unnest([home, away]) AS team, date, period FROM LeagueInput)
      GROUP BY team QUALIFY last_date > max(last_date) OVER () - 730
    references:
      latest: {to: Form, via: [id, period]}
    attributes:
      strength:                       # relative to the average of these teams
        value: latest.strength - avg(Team.latest.strength)

  Era:                                # what all the games of one period share
    sql: |
      SELECT period AS id, lag(period) OVER (ORDER BY period) AS last_period, (period - last_period) / 365.25 AS years
      FROM LeagueInput GROUP BY period
    references:
      previous: {to: Era, via: last_period, inverse: next, fill: none}
    attributes:
      scoring:
        p:
          - years > 0: {normal: previous.scoring, sd: 0.02 * sqrt(years)}
          - else: {normal: base, sd: 0.05}
      advantage:
        p:
          - years > 0: {normal: previous.advantage, sd: 0.02 * sqrt(years)}
          - else: {normal: home_advantage, sd: 0.05}
