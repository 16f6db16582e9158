"""The evidence and interventions of a batch of scenarios, as arrays over one ground network."""

from typing import NamedTuple

from prmdb.arrays import BoolArray, IntArray

BASELINE_SCENARIO_ID = -1
EVIDENCE_ACTIONS = ("observe", "do", "forget")
OBSERVE, DO, FORGET = range(len(EVIDENCE_ACTIONS))


class EvidenceChanges(NamedTuple):
    """The lines that observe, forget or intervene on a variable that is unobserved in the ground network.

    The first five arrays have one element per line, and the last three have one per scenario.

    Attributes:
        slots: An id for the line's (attribute, row) pair.
        states: The index of the line's state. It is -1 for `forget`, and the variable's cardinality for a value outside
            its domain.
        only_observes: Whether the scenario only observes such variables.
        is_impossible: Whether the scenario is known to have probability zero without inference.
        needs_regrounding: Whether the scenario changes something that this ground network treats as fixed.
    """

    scenarios: IntArray
    slots: IntArray
    actions: IntArray
    variables: IntArray
    states: IntArray
    only_observes: BoolArray
    is_impossible: BoolArray
    needs_regrounding: BoolArray

    def filter_lines(self, is_kept: BoolArray) -> EvidenceChanges:
        """Return a copy with only the lines where `is_kept` is true. The per-scenario arrays are unchanged."""
        return self._replace(**{name: getattr(self, name)[is_kept] for name in self._fields[:5]})
