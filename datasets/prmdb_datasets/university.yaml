# A university, after section 8.5 of Avi Pfeffer's thesis, Probabilistic Reasoning for Complex Systems (2000).
# Only grades are recorded. Everything else is inferred from them: a low grade says less against a student if the
# rest of the class did badly too.
#
# The tables, whose foreign keys give the references used below:
#   professor(id)   course(id)   student(id, year)
#   registration(student_id, course_id, professor_id, tutored, grade)   resit(student_id, course_id)
# Nobody has a tutor or a resit yet: those are for scenarios to try.
database: university.duckdb

classes:
  Professor:
    table: professor
    attributes:
      good_teacher: {p: 0.7}          # with no `states`, an attribute is true or false

  Course:
    table: course
    attributes:
      difficult: {p: 0.4}

  Student:
    table: student
    attributes:
      smart: {p: 0.4}
      hard_working: {p: 0.6}
      gpa:                            # `registration` is all the rows that refer to this student
        value: avg(registration.points)
      honours: {value: gpa >= 3.5}
      at_risk: {value: gpa < 2.5}

  Registration:
    table: registration
    attributes:
      understands:
        p:                            # the first case that holds applies
          - tutored AND (student.smart OR student.hard_working): 0.95
          - tutored: 0.6
          - student.smart AND student.hard_working AND professor.good_teacher: 0.95
          - student.smart AND student.hard_working: 0.75
          - (student.smart OR student.hard_working) AND professor.good_teacher: 0.75
          - student.smart OR student.hard_working OR professor.good_teacher: 0.3
          - else: 0.05
      grade:                          # the table has this column, so it is observed wherever it is not NULL
        states: [F, C, B, A]
        p:
          - understands AND course.difficult: {F: 0.02, C: 0.13, B: 0.4, A: 0.45}
          - understands: {F: 0.01, C: 0.04, B: 0.15, A: 0.8}
          - course.difficult: {F: 0.4, C: 0.45, B: 0.13, A: 0.02}
          - else: {F: 0.15, C: 0.45, B: 0.3, A: 0.1}
      points:                         # the better of the exam and its resit, if there is one
        value: greatest(CASE grade WHEN 'A' THEN 4 WHEN 'B' THEN 3 WHEN 'C' THEN 2 ELSE 0 END, max(resit.points))

  Resit:
    table: resit
    attributes:
      points:                         # a second try with the same understanding, and a B at best
        states: [0, 2, 3]
        p:
          - registration.understands: {0: 0.02, 2: 0.08, 3: 0.9}
          - registration.course.difficult: {0: 0.4, 2: 0.45, 3: 0.15}
          - else: {0: 0.15, 2: 0.45, 3: 0.4}
