"""Any text round-trips through the YAML that is written for it."""

import random

from prmdb.model.yaml_loader import compose_yaml
from prmdb.model.yaml_nodes import YamlEntry
from prmdb.model.yaml_writer import format_scalar, format_sql_scalar

FRAGMENTS = [*"ab1é東 \t\n\x85\u2028:#,[]{}'\"\\-?!&*|>%@`~=.+()", "null", "true", "1e5", "<<", ": ", " #"]


def test_text_round_trips():
    rng = random.Random(0)
    for text in {"".join(rng.choices(FRAGMENTS, k=rng.randint(1, 4))) for _ in range(400)}:
        name, block, flow = format_scalar(text), format_sql_scalar(text), format_sql_scalar(text, in_flow=True)
        root = YamlEntry(compose_yaml(f"- {block}: {block}\n- {{{flow}: {flow}}}\n- {{{name}: {name}}}\n", ""), "")
        members = [member for item in root.get_items("", "") for member in item.get_members()]
        assert [(entry.name, entry.get_raw_text(), entry.is_null) for entry in members] == [(text, text, False)] * 3
        assert members[-1].parse_scalar() == text
