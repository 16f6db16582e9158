# advisors.yaml with the advisor summed out. An advisor is helpful with probability 0.6.
classes:
  Student:
    table: student
    attributes:
      smart: {p: 0.4}
      published:
        p:
          - smart: 0.74
          - else: 0.28
