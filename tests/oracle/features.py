"""Feature flags for random cases, and the named families of cases that the tests use."""

from typing import NamedTuple

from oracle.expressions import AGGREGATES


class Features(NamedTuple):
    """The language features that a random case may use. The `repr` is part of the random seed, so renaming a field
    changes every case.
    """

    storages: tuple = ("rows", "csv", "duckdb")
    keys: tuple = ("integer", "text", "composite", "positional")
    states: tuple = ("boolean", "numeric", "decimal", "text")
    distributions: tuple = ("chance", "by_state", "weights", "ordered_logit", "poisson", "stored")
    edits: tuple = ("given", "do", "likelihood", "forget")
    aggregates: tuple = ()
    foreign_keys: bool = True
    optional_references: bool = True
    self_references: bool = False
    longest_chain: int = 3
    values: bool = True
    parameters: bool = True
    plain_columns: bool = True
    hard_zeros: bool = False
    subclasses: bool = False
    # A tree-shaped case has a hierarchical plan for any rows. A class has at most one forward reference,
    # an inverse feeds at most one aggregate, which reads only its own terms, no attribute's states depend on the
    # data, and each target and edit concerns one instance and the chain from it.
    tree_shaped: bool = False
    most_worlds: int = 600


TREE = Features(
    tree_shaped=True,
    optional_references=False,
    hard_zeros=True,
    aggregates=("bool_or", "bool_and", "min", "max"),
)
LIVE = TREE._replace(storages=("duckdb",), keys=("integer", "text", "composite"), edits=(), most_worlds=200)

FAMILIES = {
    "simple": Features(
        keys=("integer",),
        states=("boolean", "text"),
        distributions=("chance", "by_state"),
        edits=(),
        optional_references=False,
        values=False,
        parameters=False,
        plain_columns=False,
    ),
    "chains": Features(),
    "zeros": Features(hard_zeros=True),
    "pedigrees": Features(self_references=True, hard_zeros=True),
    "aggregates": Features(aggregates=tuple(AGGREGATES)),
    "subclasses": Features(subclasses=True),
    "everything": Features(aggregates=tuple(AGGREGATES), self_references=True, hard_zeros=True, subclasses=True),
    "tree": TREE,
}
