# Computers as objects within objects, after chapter 4 and section 8.4 of Avi Pfeffer's thesis (2000); the numbers are
# invented. Only the computers and what happened on them are rows. Each part is a generic instance that knows nothing
# of the machine around it but its inputs. Which part is at fault?
#
# The tables:   computer(id, kind, old)   event(id, computer_id, kind, succeeded)
database: diagnosis.duckdb

classes:
  Cable:
    attributes:
      loose: {p: 0.02}

  Fan:
    attributes:
      old: {}                         # an input: whoever holds a fan must bind it
      stalled: {p: CASE WHEN old THEN 0.15 ELSE 0.02 END}

  PowerSupply:
    attributes:
      old: {}
      worn: {p: CASE WHEN old THEN 0.1 ELSE 0.01 END, private: true}      # for this class's rules, and for questions
      stable: {p: CASE WHEN worn THEN 0.4 ELSE 0.995 END}

  Motor:
    attributes:
      powered: {}
      hot: {}
      seized: {p: CASE WHEN hot THEN 0.25 ELSE 0.01 END, private: true}
      spins: {value: powered AND NOT seized}

  Drive:                              # all that a computer needs to know of a drive: two inputs and an output
    attributes:
      powered: {}
      hot: {}
      works:
        p:
          - NOT powered: 0
          - hot: 0.8
          - else: 0.96

  HardDrive:                          # a refinement: the same inputs and output, with parts between them
    extends: Drive
    references:
      motor: {to: Motor, bind: {powered: powered, hot: hot}, private: true}
      cable: {to: Cable, private: true}
    attributes:
      scratched: {p: 0.03, private: true}
      works:
        p:
          - NOT motor.spins: 0
          - cable.loose OR scratched: 0.3
          - else: 0.999

  SolidStateDrive:
    extends: Drive
    attributes:
      worn_out: {p: CASE WHEN hot THEN 0.06 ELSE 0.02 END, private: true}
      works:
        p:
          - NOT powered: 0
          - worn_out: 0.2
          - else: 0.999

  Printer:
    references:
      cable: {to: Cable, private: true}
    attributes:
      jammed: {p: 0.08, private: true}
      ready: {value: NOT jammed AND NOT cable.loose}

  OperatingSystem:
    attributes:
      powered: {}
      corrupt: {p: 0.02, private: true}
      running: {value: powered AND NOT corrupt}
      has_printer_driver: {p: 0.95}

  Computer:
    table: computer
    references:
      supply: {to: PowerSupply, bind: {old: old}}
      fan: {to: Fan, bind: {old: old}}
      drive: {to: Drive, bind: {powered: supply.stable, hot: hot}}
      system: {to: OperatingSystem, bind: {powered: supply.stable}}
      printer: {to: Printer}
    attributes:
      old: {p: 0.3}
      hot: {p: CASE WHEN fan.stalled THEN 0.9 ELSE 0.03 END}

  Desktop:                            # where the kind of computer is known, so is the kind of drive
    extends: Computer
    where: kind = 'desktop'
    references:
      drive: {to: HardDrive, bind: {powered: supply.stable, hot: hot}}

  Laptop:
    extends: Computer
    where: kind = 'laptop'
    references:
      drive: {to: SolidStateDrive, bind: {powered: supply.stable, hot: hot}}

  Event:                              # any number for each computer; with no subclass, it just starts a program
    table: event
    attributes:
      succeeded: {p: CASE WHEN computer.system.running THEN 0.99 ELSE 0.05 END}

  ReadEvent:
    extends: Event
    where: kind = 'read'
    attributes:
      succeeded: {p: CASE WHEN computer.system.running AND computer.drive.works THEN 0.99 ELSE 0.05 END}

  PrintEvent:
    extends: Event
    where: kind = 'print'
    attributes:
      succeeded:
        p:
          - computer.system.running AND computer.system.has_printer_driver AND computer.printer.ready: 0.99
          - else: 0.05
