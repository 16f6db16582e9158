"""XMLBIF, Hugin NET and GeNIe XDSL files, and the names that other tools write in BIF."""

import itertools
from pathlib import Path

import numpy as np
import pyagrum
import pytest

import prmdb
from prmdb.commands.import_model import _read_named_network

HUGIN = """% a comment; with "quotes
class lawn {
  node_size = (80 40);
  discrete node a { label = "x; %"; states = ("<5%" "very high"); position = (1 2); }
  node b { subtype = interval; states = ("" ""); state_values = (0 5 10); }
  node c { states = ("élevé" "bas"); }
  potential (a) { data = (1 3); }
  potential (b |) { }
  potential (c | a b) { data = (((0.1 0.9) % a; b
    (0.2 0.8)) ((0.3 0.7) (0.4 0.6))); experience = (1); }
}"""
XDSL = """<?xml version="1.0" encoding="ISO-8859-1"?><smile version="1.0"><nodes>
<cpt id="a"><state id="x"/><state id="y"/><state id="z"/><probabilities>.2 .3 .5</probabilities></cpt>
<cpt id="b"><state id="on"/><state id="off"/><probabilities>.4 .6</probabilities></cpt>
{}</nodes><extensions><genie app="GeNIe 4.1"/></extensions></smile>"""
NODE = '<{0} id="c"><state id="high"/><state id="low"/><state id="none"/><parents>a b</parents>{1}</{0}>'


def read_network(name, text, file_encoding="utf-8"):
    (path := Path(name)).write_bytes(text.encode(file_encoding))
    return _read_named_network(path, path.suffix, None)


@pytest.mark.parametrize("suffix", ["bifxml", "net", "xdsl"])
def test_file_written_by_pyagrum_keeps_its_tables(suffix):
    original, rng = pyagrum.BayesNet(), np.random.default_rng(0)
    for name, size in zip("abcd", (2, 3, 2, 4), strict=True):
        original.add(name, size)
    for parent in "bca":
        original.addArc(parent, "d")
    for name in "abcd":
        cpt = original.cpt(name)
        cpt.fillWith(rng.uniform(0.1, 1, cpt.domainSize()).tolist()).normalizeAsCPT()
    pyagrum.saveBN(original, f"n.{suffix}")
    network = _read_named_network(Path(f"n.{suffix}"), f".{suffix}", None)
    assert len(network.batches) == 4
    for batch in network.batches:
        names = [network.names[index] for index in batch.scopes[0]]
        for states in np.ndindex(batch.tables[0].shape):
            expected = original.cpt(names[-1])[dict(zip(names, states, strict=True))]
            assert batch.tables[0][states] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_hugin_syntax(encoding):
    network = read_network("n.net", HUGIN, encoding)
    assert network.states == [("<5%", "very high"), ("[0, 5)", "[5, 10)"), ("élevé", "bas")]
    assert [batch.tables[0][..., 0].tolist() for batch in network.batches] == [0.25, 0.5, [[0.1, 0.2], [0.3, 0.4]]]


def test_white_space_may_precede_xml_declaration():
    assert read_network("n.xdsl", "\n  " + XDSL.format("")).batches[1].tables[0].tolist() == [0.4, 0.6]


def test_xdsl_last_parent_varies_fastest():
    probabilities = "<probabilities>1 0 0 0 1 0 0 0 1 0 0 1 0 1 0 0 1 0</probabilities>"
    resulting_states = "<resultingstates>high low none none low low</resultingstates>"
    for node in (NODE.format("cpt", probabilities), NODE.format("deterministic", resulting_states)):
        table = read_network("n.xdsl", XDSL.format(node)).batches[2].tables[0]
        assert table.tolist() == np.eye(3)[[[0, 1], [2, 2], [1, 1]]].tolist()


def test_noisy_max_matches_enumeration_of_causes():
    a_effects, b_effects = {1: [0.6, 0.3, 0.1], 2: [0.2, 0.3, 0.5], 0: [0, 0, 1]}, {0: [0.1, 0.5, 0.4], 1: [0, 0, 1]}
    leak = [0.05, 0.15, 0.8]
    parameters = " ".join(map(str, itertools.chain(*a_effects.values(), *b_effects.values(), leak)))
    node = NODE.format("noisymax", f"<strengths>1 2 0 0 1</strengths><parameters>{parameters}</parameters>")
    expected = np.zeros((3, 2, 3))
    for a, b, first, second, third in np.ndindex(3, 2, 3, 3, 3):
        expected[a, b, min(first, second, third)] += a_effects[a][first] * b_effects[b][second] * leak[third]
    np.testing.assert_allclose(read_network("n.xdsl", XDSL.format(node)).batches[2].tables[0], expected, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("n.xdsl", XDSL.format(NODE.format("noisyadder", "")), "n.xdsl:4: c is a node of the type noisyadder"),
        ("n.xdsl", XDSL.format(NODE.format("cpt", "")), "n.xdsl:4: expected 18 probabilities, got 0"),
        ("n.xml", '<BIF><VARIABLE TYPE="utility"><NAME>u</NAME></VARIABLE></BIF>', "u is a utility node"),
        ("n.xml", '<!DOCTYPE BIF [<!ENTITY a "b">]><BIF>&a;</BIF>', "declares an XML entity"),
        ("n.xml", "<BIF>\n<NETWORK></BIF>", "n.xml:2: the XML is invalid"),
        ("n.xml", "<html/>", "neither XMLBIF nor XDSL"),
        ("n.net", "net {}\ncontinuous node x {}", "n.net:2: x is a continuous node"),
        ("n.net", 'node x { states = ("a"); } potential (x) { model_data = (1); }', "x is defined by expressions"),
    ],
    ids=lambda value: value[-24:],
)
def test_unsupported_content_is_named(name, text, message):
    with pytest.raises(prmdb.PrmdbError, match=message):
        read_network(name, text)


def test_xmlbif_with_dtd_and_observation():
    text = """<!DOCTYPE BIF [<!ELEMENT BIF (NETWORK)*><!ATTLIST VARIABLE TYPE (nature|decision) "nature">]>
    <BIF VERSION="0.3"><NETWORK><VARIABLE><NAME>a b</NAME><OUTCOME>x &amp; y</OUTCOME><OUTCOME>z</OUTCOME>
    <PROPERTY>observed z</PROPERTY></VARIABLE><DEFINITION><FOR>a b</FOR><TABLE>.3 .7</TABLE></DEFINITION>
    </NETWORK></BIF>"""
    network = read_network("n.bif", text)
    assert (network.names, network.states, network.evidence) == (["a b"], [("x & y", "z")], {0: 1})


def test_bif_with_spaces_intervals_and_decimals():
    text = """variable age group { type discrete [2] { (-inf, 40.5], (40.5, 90] }; }
    variable risk { type discrete [2] { very low, élevé }; }
    variable dose { type discrete [2] { 0.0, 1.50 }; }
    probability ( age group ) { table 0.3, 0.7; }
    probability ( risk ) { table 0.5, 0.5; }
    probability ( dose | age group, risk ) { ( (-inf, 40.5], very low ) 0.2, 0.8; default 0.6, 0.4; }"""
    Path("n.bif").write_bytes(text.encode("mac-roman"))
    model = prmdb.import_model("n.bif", "net", encoding="mac-roman")
    result = model.query("Net.risk", given=["Net.dose = 1.5", """Net."age group" = '(-inf, 40.5]'"""])
    assert dict(zip(result.state, result.probability, strict=True)) == pytest.approx(
        {"very low": 2 / 3, "élevé": 1 / 3}
    )
