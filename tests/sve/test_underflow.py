"""Evidence on a recursive class whose probability is below the range of a double."""

import pytest

from fixtures.result_helpers import assert_bounds
from prmdb import ImpossibleEvidenceError, ToleranceError

# A fault begins if both triggers fire, and otherwise persists from a parent with probability `persistence`.
MODEL = """
    Node:
      references: {%(references)s}
      attributes:
        first: {p: %(trigger)s}
        second: {p: %(trigger)s}
        fault: {p: CASE WHEN first AND second THEN 1 ELSE %(persistence)s * %(inherited)s END}
"""
CHAIN = {"references": "left: {to: Node}", "inherited": "left.fault::INT"}
TREE = {"references": "left: {to: Node}, right: {to: Node}", "inherited": "(left.fault::INT + right.fault::INT) / 2"}


@pytest.mark.parametrize(
    ("shape", "trigger", "persistence"),
    [(CHAIN, "1.0e-152", 0.25), (CHAIN, "1.0e-250", 0.999), (TREE, "1.0e-152", 0.25), (TREE, "1.0e-250", 0.75)],
    ids=["chain-1e-304", "chain-1e-500", "tree-1e-304", "tree-1e-500"],
)
def test_posterior_given_improbable_evidence_has_closed_form(open_classes, shape, trigger, persistence):
    # P(fault) = trigger² / (1 - persistence), to a relative error of trigger².
    model = open_classes(MODEL % {**shape, "trigger": trigger, "persistence": persistence})
    assert_bounds(model.query("x.first", new="x=Node", given="x.fault"), "true", 1 - persistence)


def test_product_of_two_recursive_entries_does_not_underflow(open_classes):
    model = open_classes("""
        Node:
          references: {left: {to: Node}, right: {to: Node}}
          attributes:
            rare: {p: 1.0e-200}
            fault: {p: CASE WHEN left.rare AND right.rare THEN 1 WHEN left.fault THEN 0.25 ELSE 0 END}
    """)
    assert_bounds(model.query("x.left.fault", new="x=Node", given="x.fault"), "true", 0.25)


@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=["chain", "tree"])
def test_evidence_whose_limit_is_zero_is_impossible(open_classes, shape):
    model = open_classes(MODEL % {**shape, "trigger": 0, "persistence": 0.25})
    with pytest.raises(ImpossibleEvidenceError):
        model.query("x.first", new="x=Node", given="x.fault")


def test_loosely_bounded_entry_affects_only_evidence_on_it(open_classes):
    model = open_classes(MODEL % {**CHAIN, "trigger": "1.0e-250", "persistence": 0.999999999})
    assert_bounds(model.query("x.fault", new="x=Node"), "false", 1)
    with pytest.raises(ToleranceError):
        model.query("x.first", new="x=Node", given="x.fault")
