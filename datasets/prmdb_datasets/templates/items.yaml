# Students and questions. Each student has a hidden ability and each question a hidden difficulty, and the mark for an
# answer follows from the gap between them. So students who met different questions can still be compared.
# A NULL mark is one to forecast.
#
#   prmdb learn items.yaml --out fitted.yaml
#   prmdb query fitted.yaml Student.ability --top 10
#   prmdb backtest items.yaml --target Answer.correct

parameters:                           # all on the scale of log odds
  base: 0.0                           # of an average student on an average question
  ability_spread: 1.0                 # the sd of the abilities
  difficulty_spread: 1.0              # the sd of the difficulties

classes:
  ItemsInput:                         # the only class that reads your table
    sql: SELECT student, question, correct FROM answers

  Student:
    sql: SELECT DISTINCT student AS id FROM ItemsInput
    attributes:
      ability:
        p: {normal: 0, sd: ability_spread}

  Question:
    sql: SELECT DISTINCT question AS id FROM ItemsInput
    attributes:
      difficulty:
        p: {normal: 0, sd: difficulty_spread}

  Answer:
    sql: SELECT row AS id, student AS student_id, question AS question_id, * EXCLUDE (row, student, question) FROM ItemsInput
    references:
      student: {to: Student, via: student_id, inverse: answers}
      question: {to: Question, via: question_id, inverse: answers}
    attributes:
      correct:
        p:
          logit: base + student.ability - question.difficulty
