# A football league. Each team has a hidden attack and defence, and each side's goals follow from how its attack
# compares with the other's defence. Every team meets every other, which ties all the unknowns into one knot too
# large for exact inference, so prmdb samples and gives each probability an error.
#
# The tables:   team(name)   game(round, home, away, home_goals, away_goals)
# The goals of a game still to be played are NULL.
database: league.duckdb

parameters:
  base: 0.2                           # the log of the goals that a visitor expects against an equal
  home_advantage: 0.2                 # what playing at home adds to that
  step: 0.1                           # what each level of attack adds, and each level of defence takes away
  spread: 2                           # how many levels a typical team lies from the average

classes:
  Team:
    table: team
    attributes:
      attack:                         # a bell curve over eleven levels; `state` stands for each in turn
        states: {from: -5, to: 5}
        p: {weights: "exp(-pow(state / spread, 2) / 2)"}
      defence:
        states: {from: -5, to: 5}
        p: {weights: "exp(-pow(state / spread, 2) / 2)"}

  Game:
    table: game
    references:                       # the foreign keys give these already; declaring them chooses their names
      host: {to: Team, via: home, inverse: home_games}
      guest: {to: Team, via: away, inverse: away_games}
    attributes:
      home_goals:
        states: {from: 0, to: 9}      # the last state stands for nine or more
        p: {poisson: "exp(base + home_advantage + step * (host.attack - guest.defence))"}
      away_goals:
        states: {from: 0, to: 9}
        p: {poisson: "exp(base + step * (guest.attack - host.defence))"}
      result:
        states: [away, draw, home]
        value: CASE WHEN home_goals > away_goals THEN 'home' WHEN home_goals < away_goals THEN 'away' ELSE 'draw' END
