classes:
  Student:
    table: student
    attributes:
      level: {states: {from: 0, to: 4}, p: {weights: "pow(2, -abs(state - 2))"}}
  Lecturer:
    table: lecturer
    attributes:
      level: {states: {from: 0, to: 4}, p: {weights: "pow(2, -abs(state - 2))"}}
  Rating:
    table: rating
    references:
      student: {to: Student, via: student_id}
      lecturer: {to: Lecturer, via: lecturer_id}
    attributes:
      score:
        states: {from: 0, to: 4}
        p: {weights: "exp(-pow(state - (student.level + lecturer.level) / 2, 2) / 2)"}
