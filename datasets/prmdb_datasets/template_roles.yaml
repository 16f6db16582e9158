# How `init --template` recognises the columns that each template's first class reads, and adapts the template to them.
#
# A role:
#   holds      date, label, side, count, number, flag, result, scale or mark
#   names      what such a column is usually called; case, spacing and a closing `id` or `name` do not matter
#   vague      names that count only if nothing better is there
#   default    SQL for a table that has no such column
#   optional   the role is matched by name alone, and may be absent
#   nullable   a row is kept if this label is NULL
#
# A template:
#   layouts    the sets of roles that a table may have, with SQL over `$role` for each input column that is no role, and
#              optionally a `variant` and a `covariate_sign`; by default one layout with all the roles
#   columns    the input columns; `period` is added to those that have a date
#   outcome    SQL over the roles and a layout's columns, which is NULL on a row to forecast
#   predictor  the text in the model to which the terms of covariates are appended
#   starts     SQL aggregates over the input columns, for the starting values of parameters
#   wide       for a table with a column for each question: the roles of its rows, its columns and its cells
#   variants   changes for other kinds of outcome: `entries` replaces the model's entry at each path, `text` replaces
#              substrings, and the other keys replace the template's

league:
  roles:
    date: &date
      holds: date
      names: [date, match date, game date, played, played on, played at, kickoff, kick off, datum, fecha]
      vague: [day, time, when, start, timestamp, datetime, gameday]
      default: DATE '2000-01-01'
    home: &home
      holds: side
      names: [home, home team, home club, host, team 1, team a, heim, local]
    away: &away
      holds: side
      names: [away, away team, away club, guest, visitor, visiting team, road team, team 2, team b, gast, visitante]
    home_goals: &home_goals
      holds: count
      names: [home goals, home score, home points, home pts, home runs, host goals, host score, fthg, hg, goals 1,
              score 1, goals a, score a, player score, heim tore]
    away_goals: &away_goals
      holds: count
      names: [away goals, away score, away points, away pts, away runs, guest goals, guest score, visitor goals,
              visitor score, visitor points, visitor pts, ftag, ag, goals 2, score 2, goals b, score b,
              opponent score, gast tore]
    neutral: &neutral
      holds: flag
      names: [neutral, neutral venue, neutral site, is neutral]
      vague: [location, venue, site]
      default: "false"
      optional: true
  columns: [date, home, away, home_goals, away_goals, neutral]
  outcome: home_goals - away_goals
  predictor: era.advantage END
  starts:
    base: ln((sum(home_goals + away_goals) + 1) / (2 * count(home_goals + away_goals) + 1))

margins:
  roles:
    date: *date
    home: *home
    away: *away
    home_points: &home_points {<<: *home_goals, holds: number}
    away_points: &away_points {<<: *away_goals, holds: number}
    neutral: *neutral
  columns: [date, home, away, home_points, away_points, neutral]
  outcome: home_points - away_points
  predictor: home_advantage END
  starts:
    home_advantage: 0.2 * nullif(stddev(home_points - away_points), 0)
    spread: 0.3 * nullif(stddev(home_points - away_points), 0)
    noise: 0.85 * nullif(stddev(home_points - away_points), 0)
  variants:
    draws:
      entries:
        classes.Game.attributes.result: |
          result:
            states: [away, draw, home]
            value: CASE WHEN margin >= 0.5 THEN 'home' WHEN margin <= -0.5 THEN 'away' ELSE 'draw' END

matches:
  roles:
    date: *date
    player:
      holds: side
      names: [player, player 1, player a, p 1, white, white player, first player, fighter 1, fighter a, side 1, side a,
              home, home team, host, team, team 1, team a]
    opponent:
      holds: side
      names: [opponent, player 2, player b, p 2, black, black player, second player, fighter 2, fighter b, side 2, side b,
              away, away team, guest, visitor, team 2, team b]
    result:
      holds: result
      names: [result, outcome, winner, won, win, ftr]
      vague: [score, y]
    winner: {holds: side, names: [winner, won by, victor, winning team, w team], nullable: true}
    loser: {holds: side, names: [loser, losing team, l team]}
    player_score: *home_points
    opponent_score: *away_points
    neutral: *neutral
  layouts:
    - roles: [date, player, opponent, result, neutral]
    - roles: [date, player, opponent, winner, neutral]
      columns:
        result: >-
          CASE WHEN $winner = $player THEN 'win' WHEN $winner = $opponent THEN 'loss'
          WHEN lower($winner::VARCHAR) IN ('draw', 'tie') THEN 'draw' END
    - roles: [date, player, opponent, player_score, opponent_score, neutral]
      columns:
        result: CASE sign($player_score - $opponent_score) WHEN 1 THEN 'win' WHEN 0 THEN 'draw' WHEN -1 THEN 'loss' END
    # The sides are put in alphabetical order, so that their order does not reveal the result.
    - roles: [date, winner, loser]
      columns:
        player: least($winner, $loser)
        opponent: greatest($winner, $loser)
        result: CASE WHEN $winner < $loser THEN 'win' WHEN $winner > $loser THEN 'loss' END
      covariate_sign: CASE WHEN $winner < $loser THEN 1 ELSE -1 END
      variant: unordered
  columns: [date, player, opponent, result, neutral]
  outcome: result
  predictor: opponent_form.strength
  variants:
    unordered:
      columns: [date, player, opponent, result]
      entries: {parameters.advantage: ""}
      text: {" + CASE WHEN neutral THEN 0 ELSE advantage END": ""}
    no_draws:
      entries: {parameters.draw_width: ""}
      text: {"[loss, draw, win]": "[loss, win]", "[-draw_width, draw_width]": "[0]"}

ratings:
  roles:
    rater:
      holds: label
      names: [rater, user, reviewer, judge, critic, customer, voter, grader, annotator, respondent, reader, viewer]
      vague: [student, person, member, guest, author, participant, subject, id]
    item:
      holds: label
      names: [item, movie, film, product, book, song, track, restaurant, hotel, business, wine, lecturer, teacher,
              instructor, paper, essay]
      vague: [title, course, entry, game, question, contestant, candidate]
    rating:
      holds: scale
      names: [rating, stars, score, grade, mark, vote]
      vague: [response, resp, value, points, y]
  columns: [rater, item, rating]
  outcome: rating
  predictor: rater.leniency + item.quality
  wide: [rater, item, rating]
  variants:
    real:
      entries:
        parameters: |
          parameters:                           # all in the units of a rating
            base: 0.0                           # of an average item, from an average rater
            leniency_spread: 1.0                # the sd of the leniencies
            quality_spread: 1.0                 # the sd of the qualities
            noise: 1.0                          # the sd of a rating around its mean
        classes.Rating.attributes.rating: |
          rating:
            p:
              normal: base + rater.leniency + item.quality
              sd: noise
      starts:
        base: avg(rating)
        leniency_spread: 0.4 * stddev(rating)
        quality_spread: 0.5 * stddev(rating)
        noise: 0.75 * stddev(rating)

items:
  roles:
    student:
      holds: label
      names: [student, pupil, learner, examinee, candidate, person, user, respondent, participant]
      vague: [subject, name, id]
    question:
      holds: label
      names: [question, item, problem, task, exercise]
      vague: [q, content, assessment, assignment, quiz]
    correct:
      holds: mark
      names: [correct, right, solved, passed, success]
      vague: [score, result, outcome, response, resp, answer, ok, y, points, mark, marks, grade, credit]
    max_points:
      holds: number
      names: [max points, max score, max mark, max marks, maximum, points possible, out of]
      default: NULL::DOUBLE
      optional: true
  layouts:
    - roles: [student, question, correct, max_points]
      columns: {points: $correct, correct: $correct::BOOLEAN}
  columns: [student, question, correct]
  outcome: points
  predictor: student.ability - question.difficulty
  wide: [student, question, correct]
  variants:
    graded:
      columns: [student, question, points]
      text: {Answer.correct: Answer.points}
      entries:
        parameters.base: |
          cut1: 0.0                           # the thresholds between each mark and the next
        classes.Answer.attributes.correct: |
          points:
            states: [0, 1]
            p:
              ordered_logit: student.ability - question.difficulty
              cuts: [cut1]
          correct: {value: points = 1}
    binomial:
      columns: [student, question, points, max_points]
      text: {Answer.correct: Answer.points}
      entries:
        classes.Question.sql: &question_sql |
          sql: SELECT question AS id, greatest(max(points), max(max_points), 1) AS max_points FROM ItemsInput GROUP BY id
        classes.Answer.attributes.correct: |
          points:                         # each of a question's points is earned with the same probability
            p:
              binomial: 1 / (1 + exp(-(base + student.ability - question.difficulty)))
              trials: question.max_points
          correct: {value: points = question.max_points}
    real:
      columns: [student, question, points, max_points]
      text: {Answer.correct: Answer.points}
      entries:
        parameters: |
          parameters:                           # all in fractions of a question's `max_points`
            base: 0.7                           # of an average student on an average question
            ability_spread: 0.15                # the sd of the abilities
            difficulty_spread: 0.1              # the sd of the difficulties
            noise: 0.15                         # the sd of a mark around its mean
        classes.Question.sql: *question_sql
        classes.Answer.attributes.correct: |
          points:
            p:
              normal: question.max_points * (base + student.ability - question.difficulty)
              sd: question.max_points * noise
