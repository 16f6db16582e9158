"""A subclass that changes the states of an inherited private attribute."""

import pytest

from fixtures.result_helpers import get_distribution, get_error_message, get_probability

DRIVES = """
    Drive:
      rows: [{id: 1}, {id: 2, kind: fine}, {id: 3, wear: 'true'}, {id: 4, kind: fine, wear: much}]
      attributes:
        wear: {p: 0.2, private: %(private)s}
        ok: {p: CASE WHEN wear THEN 0.5 ELSE 0.9 END}
    Fine:
      extends: Drive
      where: kind = 'fine'
      attributes:
        wear: {states: [none, some, much], p: {none: 0.5, some: 0.3, much: 0.2}, private: true}
        %(name)s: {p: CASE wear WHEN 'none' THEN 0.9 WHEN 'some' THEN 0.6 ELSE 0.1 END}
    Finer:
      extends: Fine
      attributes:
        wear: {p: {none: 0.5, some: 0.5}}
"""


@pytest.fixture
def drives(open_classes):
    return open_classes(DRIVES % {"private": "true", "name": "ok"})


def test_rows_use_states_of_their_class(drives):
    frame = drives.query("Drive.ok")
    assert list(frame[frame.state == "true"].probability) == pytest.approx([0.82, 0.65, 0.5, 0.1])
    assert get_distribution(drives.query("Drive[1].wear")) == pytest.approx({"false": 0.8, "true": 0.2})
    assert get_distribution(drives.query("Drive[2].wear", given="Drive[2].ok")) == pytest.approx(
        {"none": 45 / 65, "some": 18 / 65, "much": 2 / 65}
    )


@pytest.mark.parametrize(("class_name", "expected"), [("Drive", 0.82), ("Fine", 0.65), ("Finer", 0.75)])
def test_generic_instance_uses_states_of_its_class(drives, class_name, expected):
    assert get_probability(drives.query("d.ok", new=f"d={class_name}")) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("instance", "new", "state", "expected"),
    [
        ("Drive[1]", (), "true", 0.5),
        ("Drive[2]", (), "some", 0.6),
        ("d", "d=Drive", "true", 0.5),
        ("d", "d=Fine", "some", 0.6),
    ],
)
@pytest.mark.parametrize("option", ["do", "given"])
def test_evidence_and_intervention_take_states_of_instance(drives, instance, new, state, expected, option):
    frame = drives.query(f"{instance}.ok", new=new, **{option: f"{instance}.wear = {state}"})
    assert get_probability(frame) == pytest.approx(expected)


@pytest.mark.parametrize("class_name", ["Fine", "Drive"])
def test_whatif_takes_states_of_subclass(drives, class_name):
    lines = f"""FROM (VALUES ('worn', 'do', '{class_name}', '2', 'wear', 'some'),
        ('worn', 'do', 'Drive', '1', 'wear', 'true'))
        t(scenario, action, class, key, attribute, value)"""
    result = drives.whatif(lines, "Drive[1].ok AND Drive[2].ok")
    assert get_probability(result[result.scenario == "worn"]) == pytest.approx(0.5 * 0.6)


def test_uncertain_subclass_mixes_both_attributes(open_classes):
    model = open_classes("""
        Drive:
          rows: [{id: 1}]
          attributes:
            fine: {p: 0.25}
            wear: {p: 0.2, private: true}
            ok: {p: CASE WHEN wear THEN 0.5 ELSE 0.9 END}
        Fine:
          extends: Drive
          where: fine
          attributes:
            wear: {states: [low, high], p: {low: 0.5, high: 0.5}, private: true}
            ok: {p: CASE wear WHEN 'low' THEN 1 ELSE 0 END}
    """)
    assert get_probability(model.query("Drive[1].ok")) == pytest.approx(0.75 * 0.82 + 0.25 * 0.5)
    assert get_distribution(model.query("Drive[1].wear")) == pytest.approx(
        {"false": 0.6, "true": 0.15, "low": 0.125, "high": 0.125}
    )


@pytest.mark.parametrize(
    ("private", "name", "expected"),
    [("false", "ok", "make the overridden attribute `private`"), ("true", "other", "override ok in Fine too")],
)
def test_invalid_replacement_raises(open_classes, private, name, expected):
    assert expected in get_error_message(open_classes, DRIVES % {"private": private, "name": name})
