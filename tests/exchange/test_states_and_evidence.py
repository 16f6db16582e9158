"""Imported networks keep the meaning of numeric states, and all the evidence that comes with them."""

from pathlib import Path

import numpy as np
import pytest

import prmdb
from prmdb.errors import ModelError

ALARM = """
variable fire {{ type discrete[2] {{ yes, no }}; }}
variable bell {{ {} type discrete[2] {{ ringing, silent }}; {} }}
probability ( fire ) {{ table 0.2, 0.8; }}
probability ( bell | fire ) {{ property "observed silent"; (yes) 0.9, 0.1; (no) 0.1, 0.9; }}
"""


@pytest.mark.parametrize("labels", [["1", "10", "2", "-3", "0", "7"], ["0.5", "10.25", "2", "-3.0", "0", "7.10"]])
def test_numeric_bif_states_compare_by_value(labels):
    generator, states = np.random.default_rng(0), ", ".join(labels)
    prior, table = generator.dirichlet(np.ones(6)), generator.dirichlet(np.ones(6), (6, 6))
    rows = [f"({labels[a]}, {labels[b]}) {', '.join(map(str, table[a, b]))};" for a in range(6) for b in range(6)]
    text = "".join(f"variable {name} {{ type discrete[6] {{ {states} }}; }}\n" for name in "abc")
    text += "".join(f"probability ( {name} ) {{ table {', '.join(map(str, prior))}; }}\n" for name in "ab")
    Path("a.bif").write_text(text + f"probability ( c | a, b ) {{ {' '.join(rows)} }}")
    Path("a.evid").write_text("1 0 1")
    result = prmdb.import_model("a.bif", "out").query("Net[1].c > 2")
    expected = (prior @ table[1])[np.array(labels, float) > 2].sum()
    assert result.probability.tolist() == pytest.approx([1 - expected, expected])


def test_numeric_o3prm_labels_compare_by_value_and_aggregate_by_position():
    Path("a.o3prm").write_text(
        "type size labels (1, 3, 2, 4); "
        "class C { size a {[0.1, 0.2, 0.3, 0.4]}; size b {[0, 0, 1, 0]}; size largest = max([a, b]); }"
    )
    model = prmdb.import_model("a.o3prm", "out")
    assert model.query("C.a > 2").probability.tolist() == pytest.approx([0.4, 0.6])
    assert model.query("C.largest = 2").probability.tolist() == pytest.approx([0.4, 0.6])


@pytest.mark.parametrize(
    "properties",
    [('property "observed ringing" ;', ""), ("", "property observed ringing;"), ("", 'property observed = "ringing";')],
)
def test_observed_property_is_evidence(properties):
    Path("a.bif").write_text(ALARM.format(*properties))
    assert prmdb.import_model("a.bif", "out").query("Net.fire").probability[0] == pytest.approx(9 / 13)


@pytest.mark.parametrize("file_name", ["a.evid", "a.bif.evid"])
def test_evidence_file_is_found_by_either_name(file_name):
    Path("a.bif").write_text(ALARM.format("", ""))
    Path(file_name).write_text("1 1 0")
    assert prmdb.import_model("a.bif", "out").query("Net.fire").probability[0] == pytest.approx(9 / 13)


@pytest.mark.parametrize(("state", "message"), [("loud", "loud is not a state of bell"), ("silent", "two states")])
def test_invalid_or_conflicting_observed_property_is_an_error(state, message):
    Path("a.bif").write_text(ALARM.format("", f'property "observed {state}";'))
    Path("a.evid").write_text("1 1 0")
    with pytest.raises(ModelError, match=message):
        prmdb.import_model("a.bif", "out")
