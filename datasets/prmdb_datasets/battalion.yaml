# Missile battalions seen from afar, after section 8.2 of Avi Pfeffer's thesis (2000); the numbers are invented.
# Battalions, their four batteries and each battery's eleven groups are rows. The units in a group are not: nobody
# has listed them, or knows how many there are. Was a battery hit, and what will its battalion do next?
#
# The tables:   environment(id)   battalion(id, environment_id, current_mission, under_fire)
#               battery(id, battalion_id)   unit_group(battery_id, kind, role, armoured, damage_reports)
database: battalion.duckdb

classes:
  Location:                           # no table, so its instances are all generic
    attributes:
      hilly: {p: 0.3}
      wooded: {p: 0.4}

  Weather:
    attributes:
      foggy: {p: 0.2}

  Environment:                        # neighbouring battalions share one
    table: environment
    references:
      location: {to: Location}        # no `via`: each environment has a location of its own, with no row
      weather: {to: Weather}
    attributes:
      sheltered:
        p:
          - location.hilly: 0.8
          - else: 0.2
      hiding:
        states: [poor, good]
        p:
          - location.wooded AND weather.foggy: {poor: 0.05, good: 0.95}
          - location.wooded OR weather.foggy: {poor: 0.3, good: 0.7}
          - else: {poor: 0.9, good: 0.1}

  Battalion:
    table: battalion
    attributes:
      under_fire: {states: [none, light, heavy], p: {none: 0.7, light: 0.2, heavy: 0.1}}
      current_mission: {states: [hide, move, launch], p: {hide: 0.5, move: 0.3, launch: 0.2}}
      can_launch: {value: count_if(batteries.can_launch) >= 3}
      can_defend: {value: count_if(batteries.can_defend) >= 3}
      can_move: {value: count_if(batteries.can_move) >= 3}
      next_mission:
        states: [hide, move, launch]
        p:
          - under_fire = 'heavy' AND can_move AND NOT can_defend: {hide: 0.1, move: 0.85, launch: 0.05}
          - can_launch AND current_mission = 'launch': {hide: 0.2, move: 0.4, launch: 0.4}
          - can_launch: {hide: 0.1, move: 0.1, launch: 0.8}
          - can_move: {hide: 0.35, move: 0.6, launch: 0.05}
          - else: {hide: 0.9, move: 0.08, launch: 0.02}

  Battery:
    table: battery
    references:
      battalion: {to: Battalion, via: battalion_id, inverse: batteries}
    attributes:
      hit:
        p:
          - battalion.under_fire = 'heavy': 0.45
          - battalion.under_fire = 'light': 0.1
          - else: 0.01
      can_launch:
        value: bool_and(groups.effective) FILTER (WHERE groups.role = 'launch')
      can_defend:
        value: bool_and(groups.effective) FILTER (WHERE groups.role = 'defend')
      can_move:
        value: bool_and(groups.effective) FILTER (WHERE groups.role = 'move')

  Group:
    table: unit_group
    references:
      battery: {to: Battery, via: battery_id, inverse: groups}
      units: {to: Unit, count: size, inverse: group}      # as many generic units as `size` turns out to be
    attributes:
      size:                           # most groups are near their full strength
        states: {from: 1, to: 4}
        p: {weights: state * state}
      effective: {value: 2 * count_if(units.operational) >= size}
      damage_reports: {value: count_if(units.reported_damaged)}

  Unit:
    references:
      group: {to: Group, inverse: units}
    attributes:
      damaged:
        p:
          - NOT group.battery.hit: 0.02
          - group.armoured AND group.battery.battalion.environment.sheltered: 0.25
          - group.armoured OR group.battery.battalion.environment.sheltered: 0.45
          - else: 0.65
      operational:
        p:
          - damaged: 0.1
          - else: 0.97
      reported:                       # good hiding keeps a unit from being seen, not from being hit
        p:
          - group.battery.battalion.environment.hiding = 'good': 0.2
          - else: 0.7
      reported_damaged:
        p:
          - reported AND damaged: 0.9
          - reported: 0.02
          - else: 0
