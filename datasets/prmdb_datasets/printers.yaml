# Rooms of printers and computers on one power supply, after the example in Lionel Torti and Pierre-Henri
# Wuillemin's paper on inference with d-separation (2010). A few users have said whether they can print; which
# machines are at fault? Every class can be summed out in one piece, in SQL, so the answers are exact at any size.
#
# The tables:   power(id)   room(id, power_id)   printer(id, room_id)   computer(id, room_id, can_print)
database: printers.duckdb

classes:
  Power:
    table: power
    attributes:
      live: {p: 0.99}

  Room:
    table: room

  Printer:
    table: printer
    attributes:
      ok:
        p:
          - room.power.live: 0.2      # a chain of foreign keys: printer.room_id, then room.power_id
          - else: 0.01

  Computer:
    table: computer
    attributes:
      ok:
        p:
          - room.power.live: 0.9
          - else: 0.05
      has_printer:                    # over all the printers of the room, and worked out once for each room
        value: bool_or(room.printer.ok)
      can_print:                      # observed wherever the column is not NULL
        p:
          - ok AND has_printer: 0.95
          - ok: 0.05
          - has_printer: 0.02
          - else: 0.01
