# Students and their grades. Nothing is shared between students, so each is a small problem of its own.
#
# The tables:   student(id)   registration(id, student_id, grade)
database: grades.duckdb

classes:
  Student:
    table: student
    attributes:
      smart: {p: 0.4}

  Registration:
    table: registration
    attributes:
      understands:
        p:
          - student.smart: 0.85
          - else: 0.3
      grade:
        states: [C, B, A]
        p:
          - understands: {C: 0.05, B: 0.25, A: 0.7}
          - else: {C: 0.5, B: 0.4, A: 0.1}
