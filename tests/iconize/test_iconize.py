"""`iconize` preserves the posteriors of the original model, or raises an error that gives the reason."""

import json
import random
import re
from textwrap import dedent

import pytest

import prmdb
from oracle.runner import get_seeds
from prmdb import PrmdbError, QuestionError, RefusedError
from prmdb.iconize import iconize_class
from prmdb.options import InferenceOptions
from prmdb.session import open_project
from prmdb_cli.main import run

CAR = """\
# Two lamps on one battery.
classes:
  Bulb:
    attributes:
      powered: {}   # an input
      blown: {p: 0.1, private: true}
      glows: {value: powered AND NOT blown}
  Lamp:
    references:
      bulb: {to: Bulb, bind: {powered: powered}, private: true}
    attributes:
      powered: {}   # from the car
      shines: {p: CASE WHEN bulb.glows THEN 0.95 ELSE 0 END}

  # The whole.
  Car:
    references:
      front: {to: Lamp, bind: {powered: charged}}
      rear:  {to: Lamp, bind: {powered: charged}}
    attributes:
      charged: {p: 0.9}
"""


def write_model(tmp_path, model):
    path = tmp_path / "model.yaml"
    path.write_bytes((dedent(model) if isinstance(model, str) else json.dumps({"classes": model}, indent=1)).encode())
    return path


def run_iconize(path, name, out="icon.yaml"):
    result = iconize_class(open_project(path), name, InferenceOptions(), path.parent / out)
    return path.parent / out, result


def query_probabilities(path, *expressions, **query_options):
    frame = prmdb.open(path).query(*expressions, **query_options)
    assert set(frame.method) == {"exact"}
    return {(row.variable, row.state): row.probability for row in frame.itertuples() if row.probability > 1e-14}


def assert_same_posteriors(path, icon, *expressions, **query_options):
    expected = query_probabilities(path, *expressions, **query_options)
    assert query_probabilities(icon, *expressions, **query_options) == pytest.approx(expected, abs=1e-9)


def test_iconize_changes_only_private_members_and_dependents(tmp_path):
    icon, result = run_iconize(write_model(tmp_path, CAR), "lamp")
    table = "shines:\n        p:\n          - powered: 0.855\n          - else: 0"
    expected = re.sub(r"    references:\n      bulb: .*\n", "", re.sub("shines: .*", table, CAR))
    assert icon.read_text().partition("# prmdb iconize may replace")[0] == expected
    assert result.columns == {"attribute": ["Lamp.shines"], "given": ["powered"], "cases": [2]}


def test_diagnosis_demo_keeps_posteriors_in_another_directory(tmp_path):
    assert run(["demo", "diagnosis", str(tmp_path / "demo")]) == 0
    path = icon = tmp_path / "demo" / "diagnosis.yaml"
    for name in ("HardDrive", "SolidStateDrive", "OperatingSystem", "Printer"):
        source, icon = icon, tmp_path / f"{name}.yaml"
        assert run(["iconize", str(source), name, "--out", str(icon)]) == 0
    assert not {"scratched", "worn_out", "corrupt", "jammed"} & set(re.findall(r"\w+", icon.read_text()))
    assert_same_posteriors(
        path, icon, "(Computer.drive.works, Computer.system.running)", "Computer.hot", "Event.succeeded"
    )


def generate_classes(rng):
    """Return random classes with private parts, composed in series and in parallel, and each attribute's states."""
    states = {"a": None, "b": ["low", "mid", "high"]}

    def generate_attribute(name, pool):
        def generate_condition():
            parent = rng.choice(pool)
            parent_states = states[parent.split(".")[-1]]
            return (
                f"{parent} {rng.choice(['=', '<>', '>='])} {rng.choice(parent_states)!r}" if parent_states else parent
            )

        def generate_distribution():
            return (
                {"weights": {state: rng.randint(1, 9) for state in attribute_states}}
                if attribute_states
                else rng.randint(1, 99) / 100
            )

        attribute_states = states[name] = rng.choice([None, None, ["z", "y", "x"], [0, 2, 5]])
        if rng.random() < 0.25:
            if not attribute_states:
                return {"value": f"{generate_condition()} {rng.choice(['AND', 'OR'])} NOT {generate_condition()}"}
            else_clause = rng.choice(["", f"ELSE {attribute_states[2]!r}"])
            value = (
                f"CASE WHEN {generate_condition()} THEN {attribute_states[0]!r} WHEN "
                f"{generate_condition()} THEN {attribute_states[1]!r} {else_clause} END"
            )
            return {"states": attribute_states, "value": value}
        cases = [{generate_condition(): generate_distribution()} for _ in range(rng.randint(1, 3))]
        return {
            **({"states": attribute_states} if attribute_states else {}),
            "p": [*cases, {"else": generate_distribution()}],
        }

    states |= {"i": None, "warm": None}
    part = {"i": {}, "u": generate_attribute("u", ["i", "box.a", "place.warm"])}
    part["v"] = generate_attribute("v", ["i", "u"])
    box, pool = {"a": {}, "b": {"states": states["b"]}}, ["a", "b", "part.u", "part.v", "room.warm"]
    for name in ("h1", "o1", "h2", "o2", "o3"):
        box[name] = generate_attribute(name, pool + [candidate for candidate in pool if candidate[0] == "h"] * 2) | {
            "private": name[0] == "h"
        }
        pool.append(name)
    bind = {"i": rng.choice(["a", "NOT a", "b = 'low'"]), "place": "room"}
    rows = [{"id": 1, "room_id": 1, "a": True, "b": "mid"}, {"id": 2, "a": False, "b": "high"}]
    fill = rng.choice(["none", "generic"])
    # An attribute that has a `p` in any class cannot be NULL.
    value = box["o1"].get("value", "")
    is_nullable = value and (fill == "none" or (value.startswith("CASE") and "ELSE" not in value))
    override = (
        {"value": f"CASE WHEN a THEN {(states['o1'] or [True])[0]!r} END"} if is_nullable else {"p": {"weights": 1}}
    )
    return {
        "Room": {"rows": [{"id": 1}], "attributes": {"warm": {"p": 0.4}}},
        "Part": {"references": {"box": {"to": "Box"}, "place": {"to": "Room"}}, "attributes": part},
        "Box": {
            "rows": rows,
            "references": {
                "room": {"to": "Room", "via": "room_id", "fill": fill},
                "part": {"to": "Part", "inverse": "box", "bind": bind, "private": True},
            },
            "attributes": box,
        },
        "Odd": {"extends": "Box", "where": "id = 2", "attributes": {"o1": override}},
        "Rack": {
            "references": {
                "one": {"to": "Box", "bind": {"a": "lit", "b": "'low'", "room": "Room[1]"}},
                "two": {"to": "Box", "bind": {"a": "one.o3 IS NULL OR one.o2 = one.o2 AND lit", "b": "level"}},
            },
            "attributes": {"lit": {"p": 0.5}, "level": {"states": states["b"], "p": {"weights": 1}}},
        },
    }, states


@pytest.mark.seeded
@pytest.mark.parametrize("seed", sorted({*get_seeds(3), 13}))
def test_random_classes_keep_posteriors_under_evidence_and_intervention(seed, tmp_path):
    rng = random.Random(seed)
    classes, states = generate_classes(rng)
    path = write_model(tmp_path, classes)
    try:
        icon, _ = run_iconize(path, "Box")
    except RefusedError as refusal:
        assert "share a private cause" in refusal.problem and len(re.findall(r"\bo\d\b", refusal.problem)) > 1
        assert seed not in range(3), "the default seeds must be iconized"
        return
    assert not {"h1", "h2", "part"} & set(re.findall(r"\w+", icon.read_text()))
    joints = [f"({box}.o1, {box}.o2, {box}.o3, Room[1].warm)" for box in ("Box", "r.one", "r.two")]
    output = rng.choice(["o1", "o2"])
    state = rng.choice(states[output] or ["true", "false"])
    edits = {"do": [f"Box[1].{output} = {state}", f"r.two.{output} = {state}"], "given": "r.lit OR Room[1].warm"}
    assert_same_posteriors(path, icon, *joints, new="r=Rack")
    assert_same_posteriors(path, icon, *joints, new="r=Rack", **edits)


SECRET = "secret: {p: 0.3, private: true}"
SHOWN = "shown: {p: CASE WHEN secret THEN 0.9 ELSE 0.2 END}"
SUPPORTED_MODELS = {
    "columns": (
        """
        A:
          rows: [{id: 1, age: 3, kind: "it's", new: true, seen: true}, {id: 2, age: 9, new: false}, {id: 3, age: 5}]
          attributes:
            secret: {private: true, p: [{age < 5 AND kind = 'it''s': 0.1}, {age < 5: 0.2}, {else: 0.7}]}
            shown: {observed: seen, p: CASE WHEN secret THEN 0.9 WHEN new THEN 0.4 ELSE 0.2 END}
            other: {value: NOT secret}
        """,
        ["(A.shown, A.other)"],
    ),
    "a part bound to a comparison": (
        """
        Part: {attributes: {old: {}, ok: {p: CASE WHEN old THEN 0.5 ELSE 0.9 END}}}
        A:
          rows: [{id: 1, age: 3}, {id: 2, age: 9}, {id: 3}]
          references: {part: {to: Part, bind: {old: age > 5 OR worn}, private: true}}
          attributes: {worn: {p: 0.2}, ok: {value: part.ok}}
        """,
        ["(A.ok, A.worn)"],
    ),
    "values with no states": (
        """
        Egg: {attributes: {warm: {}, hatches: {p: CASE WHEN warm THEN 0.9 ELSE 0.2 END}}}
        A:
          rows: [{id: 1}]
          references: {eggs: {to: Egg, count: laid, bind: {warm: warm}, private: true}}
          attributes:
            warm: {p: 0.6}
            laid: {states: [0, 1, 3], p: {weights: 1}, private: true}
            chicks: {value: count_if(eggs.hatches)}
            share: {value: avg(eggs.hatches::INT) / 7}
            size: {value: CASE WHEN laid > 0 THEN 'some' ELSE 'no eggs' END}
        """,
        ["(A.chicks, A.share, A.size, A.warm)", "A.chicks = 9"],
    ),
    "a pedigree, with a rule that NULL would break": (
        """
        A:
          rows: [{id: 1}, {id: 2, mother_id: 1}, {id: 3, mother_id: 2, gene: true}]
          references: {mother: {to: A, via: mother_id, fill: none}}
          attributes:
            secret: {private: true, p: [{mother IS NULL: 0.3}, {else: 0.1 + 0.7 * mother.gene::INT}]}
            gene: {p: CASE WHEN secret THEN 0.9 ELSE 0.2 END}
            ill: {p: CASE WHEN secret THEN 0.6 ELSE 0.1 END}
        """,
        ["(A.gene, A.ill)"],
    ),
    "an output that feeds an input": (
        f"""
        A:
          attributes:
            fed: {{}}
            {SECRET}
            late: {{p: CASE WHEN secret AND fed THEN 0.8 ELSE 0.1 END}}
            {SHOWN}
        B:
          rows: [{{id: 1}}]
          references: {{a: {{to: A, bind: {{fed: NOT a.shown}}}}}}
        """,
        ["(B.a.late, B.a.shown)"],
    ),
    "an uncertain subclass": (
        f"""
        Base:
          rows: [{{id: 1, shown: true}}, {{id: 2}}]
          attributes:
            size: {{states: [1, 2, 3], p: {{weights: state}}, private: true}}
            shown: {{p: 0.5}}
        A:
          extends: Base
          where: size > 1
          attributes:
            secret: {{p: size / 4, private: true}}
            {SHOWN}
            added: {{value: secret}}
        """,
        ["(Base.shown, Base.added, Base.size)"],
    ),
    "a private way back to the owner": (
        f"""
        Fleet:
          references: {{ships: {{to: A, inverse: fleet, count: 2}}}}
          attributes: {{alert: {{p: 0.4}}}}
        A:
          references: {{fleet: {{to: Fleet, inverse: ships, private: true}}}}
          attributes:
            secret: {{p: CASE WHEN fleet.alert THEN 0.9 ELSE 0.1 END, private: true}}
            {SHOWN}
        """,
        ["(x.alert, count_if(x.ships.shown))"],
    ),
    "a part that reads a row": (
        """
        Sky: {rows: [{id: far away}], attributes: {group: {p: 0.3}}}
        Part: {attributes: {ok: {p: "CASE WHEN Sky['far away'].group THEN 0.9 ELSE 0.2 END"}}}
        A:
          rows: [{id: 1, ok: true}, {id: 2}]
          references:
            part: {to: Part, private: true}
            same: {to: Part, fill: part, private: true}
          attributes: {ok: {value: same.ok}, rare: {p: CASE WHEN part.ok THEN 1 - 1e-13 ELSE 1 END}}
        """,
        ["A.ok", "Sky.group"],
    ),
}


def format_classes_yaml(text):
    return "classes:\n" + "".join(f"  {line}\n" for line in dedent(text).strip().splitlines())


@pytest.mark.parametrize("name", SUPPORTED_MODELS)
def test_iconize_preserves_posteriors(name, tmp_path):
    text, expressions = SUPPORTED_MODELS[name]
    path = write_model(tmp_path, format_classes_yaml(text))
    icon, result = run_iconize(path, "A")
    assert result.columns["attribute"]
    assert not re.search(r"\b(secret|laid|part)\b", icon.read_text())
    assert_same_posteriors(path, icon, *expressions, new="x=Fleet" if "Fleet" in text else None)


SECRET_AND_SHOWN = f"{SECRET}, {SHOWN}"
ONE_ROW = "rows: [{id: 1}]"
MANY_INPUTS = ", ".join(f"i{index}: {{}}" for index in range(15))
REFUSED_MODELS = {
    "is observed": f"A: {{rows: [{{id: 1, secret: true}}], attributes: {{{SECRET_AND_SHOWN}}}}}",
    "its subclass B reads": f"A: {{attributes: {{{SECRET}}}}}\nB: {{extends: A, attributes: {{{SHOWN}}}}}",
    "its subclass B overrides": (
        f"A: {{attributes: {{{SECRET_AND_SHOWN}}}}}\nB: {{extends: A, attributes: {{secret: {{p: 1}}}}}}"
    ),
    "binds the private": (
        f"A: {{attributes: {{{SECRET_AND_SHOWN}}}}}\nB: {{references: {{a: {{to: A, bind: {{secret: true}}}}}}}}"
    ),
    "another instance's": f"A: {{{ONE_ROW}, attributes: {{{SECRET}, x: {{value: 'A[1].secret'}}}}}}",
    "a remaining member reads": "P: {attributes: {i: {}}}\n"
    f"A: {{references: {{p: {{to: P, bind: {{i: secret}}}}}}, attributes: {{{SECRET}}}}}",
    "each value of age": f"A: {{rows: [{{age: 3}}], attributes: {{secret: {{p: 1 / age, private: true}}, {SHOWN}}}}}",
    "aggregates over b": f"A: {{{ONE_ROW}, attributes: {{secret: {{value: count(b) > 0, private: true}}, {SHOWN}}}}}\n"
    "B: {rows: [{a_id: 1}], references: {a: {to: A, via: a_id}}}",
    "from outside it": f"A: {{{ONE_ROW}, attributes: {{secret: {{value: bool_or(B.x), private: true}}, {SHOWN}}}}}\n"
    f"B: {{{ONE_ROW}, attributes: {{x: {{p: 0.5}}}}}}",
    "are recursive": "A: {references: {before: {to: A, private: true}}, "
    "attributes: {wet: {p: CASE WHEN before.wet THEN 0.6 ELSE 0.1 END}}}",
    "32,768 rows": f"A: {{attributes: {{{MANY_INPUTS}, {SHOWN}, "
    f"secret: {{private: true, value: {' AND '.join(f'i{index}' for index in range(15))}}}}}}}",
    "declare it in P too": "P: {attributes: {ok: {value: a.x}}}\n"
    "A: {references: {p: {to: P, inverse: a, private: true}}, attributes: {x: {p: 0.5}, y: {value: p.ok}}}",
    "that link would be lost": f"P: {{{ONE_ROW}, references: {{a: {{to: A}}}}, attributes: {{ok: {{p: 0.5}}}}}}\n"
    "A: {references: {p: {to: P, inverse: a, private: true}}, attributes: {y: {value: p.ok}}}",
    "its last state": f"A: {{rows: [{{n: 7}}], attributes: {{{SECRET}, "
    "n: {states: [0, 1, 2], p: {poisson: 1 + secret::INT}}}}",
    "YAML alias": f"A: {{attributes: {{secret: &same {{p: 0.3, private: true}}, {SHOWN}}}}}\n"
    "B: {attributes: {x: *same}}",
    "feed back": f"A: {{attributes: {{i: {{}}, j: {{}}, {SECRET}, "
    "x: {value: secret AND i}, y: {value: secret AND j}}}\n"
    "B: {references: {a: {to: A, bind: {i: a.y, j: true}}, b: {to: A, bind: {i: true, j: b.x}}}}",
}


@pytest.mark.parametrize("reason", REFUSED_MODELS)
def test_inexact_iconization_is_refused(reason, tmp_path):
    with pytest.raises(PrmdbError, match=reason):
        run_iconize(write_model(tmp_path, format_classes_yaml(REFUSED_MODELS[reason])), "A")
    assert not (tmp_path / "icon.yaml").exists()


def test_inlined_parameter_is_reported_in_notes(tmp_path):
    text = "parameters: {wear: 0.1, charge: 0.9}\n" + CAR.replace("p: 0.1", "p: wear").replace("p: 0.9", "p: charge")
    _, result = run_iconize(write_model(tmp_path, text), "Lamp")
    assert [note for note in result.notes if "the parameter" in note] == [
        "The numbers are now fixed: iconize again after a change to the parameter wear."
    ]


def test_line_endings_and_yaml_aliases_are_preserved(tmp_path):
    text = f"""\
        classes:
          B: {{attributes: {{x: &hidden {{p: 0.3, private: true}}}}}}
          A:
            attributes:
              secret:
                *hidden
              {SHOWN}  # gone with its rule
              # about the last
              last: {{p: 0.5}}
        """
    icon, _ = run_iconize(write_model(tmp_path, dedent(text).replace("\n", "\r\n")), "A")
    assert b"    attributes:\r\n      shown: {p: 0.41}\r\n      # about the last\r\n" in icon.read_bytes()


def test_iconize_overwrites_only_generated_file(tmp_path):
    path = write_model(tmp_path, CAR)
    icon, _ = run_iconize(path, "Lamp")
    assert "unchanged" in run_iconize(path, "Car")[1].notes[0]
    assert icon.read_text().startswith(CAR)
    icon.write_text("mine")
    for name, out, problem in (("Lamp", icon, "did not write"), ("Lamp", path, "the model"), ("Lump", icon, "Lamp")):
        with pytest.raises(QuestionError, match=problem):
            run_iconize(path, name, out)
    assert (icon.read_text(), path.read_text()) == ("mine", CAR)


@pytest.mark.parametrize(("top", "fill"), [(3, {}), (2, {"fill": "none"})])
def test_inputs_read_through_foreign_keys_need_no_case_for_null(tmp_path, top, fill):
    level = {"states": {"from": 0, "to": top}, "p": {"weights": "1 + state"}}
    references = {name: {"to": "Team", "via": f"{name}_id", **fill} for name in ("home", "away")}
    attributes = {
        "keen": {"private": True, "p": f"home.level / {top}"},
        "won": {"p": f"(keen::INT + 1 - away.level / {top}) / 2"},
    }
    game = {"rows": [{"home_id": 1, "away_id": 2}], "references": references, "attributes": attributes}
    path = write_model(
        tmp_path, {"Team": {"rows": [{"id": 1}, {"id": 2}], "attributes": {"level": level}}, "Game": game}
    )
    icon, _ = run_iconize(path, "Game")
    assert_same_posteriors(path, icon, "Team.level", given="Game[1].won")
