# Who will drop out of a course? A regression on the student, and on the quizzes of the first four weeks.

database: retention.duckdb

classes:
  Student:
    table: student
    key: student_id

  Enrolment:
    table: enrolment
    key: [student_id, course_id]
    references:
      student: {to: Student, via: student_id}
    attributes:
      dropped_out:                    # NULL in the current year
        regression: [avg(quizzes.score), count(quizzes), student.job_hours, mentored]

  Quiz:
    table: quiz
    key: [student_id, course_id, week]
    references:
      enrolment: {to: Enrolment, via: [student_id, course_id], inverse: quizzes}
