# Students whose advisors are in no table.
classes:
  Professor:
    attributes:
      tenured: {p: 0.6}
      busy: {p: CASE WHEN tenured THEN 0.7 ELSE 0.45 END}
      helpful: {p: CASE WHEN busy THEN 0.4 ELSE 0.9 END}
  Student:
    table: student
    references:
      advisor: {to: Professor}
    attributes:
      smart: {p: 0.4}
      published:
        p:
          - smart AND advisor.helpful: 0.9
          - smart: 0.5
          - advisor.helpful: 0.4
          - else: 0.1
