"""Error messages for invalid open-world models and queries."""

import pytest

from fixtures.result_helpers import get_error_message, get_probability

PLACE_CLASS = "Place: {rows: [{id: camp}], attributes: {foggy: {p: 0.1}}}\n"


def format_unit_model(references, attributes="{seen: {value: a.foggy}}", extra_classes=""):
    return (
        f"{PLACE_CLASS}{extra_classes}Unit: {{rows: [{{id: 1}}], references: {references}, attributes: {attributes}}}"
    )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (format_unit_model("{a: {to: Place, fill: b}, b: {to: Place, fill: a}}"), "circular: a → b → a"),
        (format_unit_model("{a: {to: Place, fill: a}}"), "circular: a → a"),
        (format_unit_model("{a: {to: Place, fill: seen}}"), "seen is not an instance"),
        (format_unit_model("{a: {to: Place, fill: 'Unit[1]'}}"), "is a Unit, and the reference is to Place"),
        (format_unit_model("{a: {to: Place, fill: 'Place[cmap]'}}"), "did you mean camp?"),
        (format_unit_model("{a: {to: Place, fill: Place}}"), "{among: Place}"),
        (format_unit_model("{a: {to: Place, fill: {among: 'Place[camp]'}}}"), "has one value"),
        (format_unit_model("{a: {to: Place, fill: generic Unit}}"), "Unit is not a subclass of Place"),
        (format_unit_model("{a: {to: Place, fill: [id = 2: generic]}}"), "no case of the `fill` of a applies"),
        (format_unit_model("{a: {to: Place, fill: [a.foggy: generic, else: none]}}"), "depends on"),
        (format_unit_model("{a: {to: Place, fill: {among: Place, weight: 0}}}"), "every weight is 0"),
        (
            format_unit_model("{a: {to: Place, fill: {among: Place, weight: -1}}}"),
            "row 1: the weight of Place camp for a is -1",
        ),
        (format_unit_model("{a: {to: Place, bind: {fogy: true}}}"), "did you mean foggy?"),
        (format_unit_model("{a: {to: Place, bind: {foggy: 3}}}"), "3 is not one of its states"),
        (format_unit_model("{a: {to: Place, bind: {foggy: seen}}}"), "cycle"),
        (format_unit_model("{a: {to: Place, count: 2}}"), "a.foggy has many values"),
        (
            format_unit_model("{a: {to: Place, count: id - 2}}", "{seen: {value: count(a)}}"),
            "count of a is NULL, negative",
        ),
        (
            format_unit_model("{a: {to: Mist}}", extra_classes="Mist: {attributes: {foggy: {}}}\n"),
            "foggy is an input, and nothing binds",
        ),
        (
            format_unit_model("{a: {to: Mist, via: id}}", extra_classes="Mist: {attributes: {foggy: {p: 1}}}\n"),
            "Mist, which has no rows",
        ),
        (
            format_unit_model("{a: {to: Mist}}", extra_classes="Mist: {attributes: {foggy: {p: 1, private: true}}}\n"),
            "private to Mist",
        ),
        (
            format_unit_model("{a: {to: Mist}}", extra_classes="Mist: {attributes: {foggy: {p: 2}}}\n"),
            "the probability is 2 for Unit.a.foggy",
        ),
        (
            format_unit_model("{a: {to: Bog}}", extra_classes="Bog: {extends: Place, where: foggy OR NOT foggy}\n"),
            "`where` does not determine an attribute's state",
        ),
        *(
            (
                format_unit_model(
                    f"{{a: {{to: Place, fill: {fill}}}, b: {{to: Unit}}}}", "{seen: {value: a.foggy AND b.seen}}"
                ),
                "cannot fill a in a recursive model",
            )
            for fill in ("'Place[camp]'", "{among: Place}")
        ),
        (
            "A: {rows: [{id: 1}, {id: 2, up_id: 1}, {id: 3, up_id: 1}], attributes: {x: {value: down IS NULL}},\n"
            "  references: {up: {to: A, via: up_id, fill: none, inverse: down}, down: {to: A}}}",
            "2 rows have it as their up, and it has only one down",
        ),
        (
            "A: {rows: [{id: 1}], attributes: {x: {p: 0.5}, y: {p: 0.5}, z: {p: 0.5}}}\n"
            "B: {extends: A, where: x, attributes: {z: {p: 0.1}}}\n"
            "C: {extends: A, where: y, attributes: {z: {p: 0.2}}}",
            "can be both a B and a C",
        ),
        (
            "A: {rows: [{id: 1}], references: {bs: {to: B, count: 1, inverse: a}}}\n"
            "B: {rows: [{a_id: 1}, {a_id: 1}], references: {a: {to: A, via: a_id}}}",
            "the count of bs is at least that of its rows",
        ),
        (
            "A: {rows: [{id: 1}]}\n"
            "B: {rows: [{id: 1}, {id: 2}], references: {a: {to: A, fill: {among: A, distinct: true}}}}",
            "no two B rows have the same a",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_check_reports_model_error(open_classes, text, expected_message):
    assert expected_message in get_error_message(open_classes(text).check)


@pytest.mark.parametrize(
    ("expression", "keywords", "expected_message"),
    [
        ("Mist.thick", {}, "new='x=Mist', and x.thick"),
        ("x.thick", {"new": "x"}, "a name, `=` and a class"),
        ("x.thick", {"new": "x=Mits"}, "did you mean Mist?"),
        ("x.thick", {"new": ["x=Mist", "x=Unit"]}, "x is already a Mist"),
        ("xx.thick", {"new": "x=Mist"}, "did you mean x?"),
        ("x.seen", {"new": "x=Unit", "do": "x.a = cmap"}, "did you mean camp?"),
        ("x.seen", {"new": "x=Unit", "do": "x.id = big"}, "big does not fit id"),
        ("x.seen", {"new": "x=Unit", "do": ["x.id = 1", "x.id = 2"]}, "contradicts"),
        ("Unit[1].seen", {"do": "Unit[1].a.foggy = true"}, "different instances in different worlds"),
    ],
)
def test_invalid_query_reports_error(open_classes, expression, keywords, expected_message):
    references = "{a: {to: Place, fill: [moved: generic, else: 'Place[camp]']}}"
    text = format_unit_model(
        references, "{moved: {p: 0.5}, seen: {value: a.foggy}}", "Mist: {attributes: {thick: {p: 0.5}}}\n"
    )
    assert expected_message in get_error_message(open_classes(text).query, expression, **keywords)


NEST = """
    Egg: {attributes: {good: {p: 0.8}}}
    Nest:
      rows: [{id: 1}, {id: 2}]
      references: {eggs: {to: Egg, count: n}, first: {to: Egg, fill: [n > 0: generic, else: none]}}
      attributes:
        n: {states: [0, 1, 2], p: {0: 0.5, 1: 0.3, 2: 0.2}}
        x: %s
"""


@pytest.mark.parametrize(
    ("attribute", "state", "probability"),
    [
        ("{p: [n = 0: 0, else: count_if(eggs.good) / n]}", "true", 0.4),
        ("{p: [n = 0: 0, else: avg(eggs.good::INT)]}", "true", 0.4),
        ("{p: [n = 0: 0, first.good: 1, NOT first.good: 0]}", "true", 0.4),
        ("{states: [0, 1, 2], value: n - count_if(eggs.good)}", "2", 0.008),
    ],
)
def test_unreachable_parent_states_need_no_cpd(open_classes, attribute, state, probability):
    assert get_probability(open_classes(NEST % attribute).query("Nest[1].x"), state) == pytest.approx(probability)


def test_only_reachable_invalid_cpd_entry_is_reported(open_classes):
    message = get_error_message(
        open_classes(NEST % "{p: [n = 0: 0, else: count_if(eggs.good) / n + (id = 2 AND n = 2)::INT / 4]}").check
    )
    assert "the probability is 1.25 for Nest[2].x when id = 2, n = 2" in message


def test_distinct_constraint_applies_to_fixed_keys(open_classes):
    model = open_classes("""
        Seat: {rows: [{id: 1}, {id: 2}, {id: 3}]}
        Guest:
          rows: [{id: a, seat_id: 1}, {id: b}, {id: c}]
          references: {seat: {to: Seat, via: seat_id, fill: {among: Seat, distinct: true}}}
    """)
    assert "no two Guest rows" in get_error_message(model.query, "Guest[c].seat", do="Guest[b].seat = 1")
