"""The fast path for simple expressions returns the same result as the full parser."""

import random

from prmdb.model.expressions import parse_general_expression
from prmdb.model.fast_expressions import try_parse_fast

NAMES = [
    "a",
    "B_2",
    "a.b",
    '"T.1.x"',
    'a."2"',
    "date",
    "not",
    "both",
    "map",
    "some",
    "zone",
    "null",
    "e",
    "x",
    "lambda",
]
VALUES = [
    "",
    "",
    " = 1",
    " = 0.50",
    " = 007",
    " = 1e-3",
    " = 'A'",
    " = ''",
    " = 'é \\\\'",
    " = 'a AND b'",
    " = 'it''s'",
    " = -1",
]


def test_random_conditions():
    rng, fast_path_count = random.Random(0), 0
    for _ in range(1500):
        conditions = (
            rng.choice(["", "NOT "]) + rng.choice(NAMES) + rng.choice(VALUES) for _ in range(rng.randint(1, 3))
        )
        if fast_result := try_parse_fast(text := " AND ".join(conditions), "here"):
            parsed = parse_general_expression(text, "here")
            assert (fast_result, fast_result.tree.sql()) == (parsed, parsed.tree.sql()), text
            fast_path_count += 1
    assert fast_path_count > 300
