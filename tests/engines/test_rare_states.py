"""A sampled error covers a rare state whose averaged conditional is almost always near 0."""

import pandas as pd

import prmdb

ROW_COUNT = 300
MODEL = """
classes:
  Part:
    table: part
    attributes:
      cracked: {p: rate}
      failed: {p: [cracked: 0.999, else: 0.000001]}
"""


def test_errors_cover_the_effects_of_rare_causes(tmp_path):
    (tmp_path / "model.yaml").write_text(MODEL)
    parts = pd.DataFrame({"id": range(ROW_COUNT)}).assign(rate=lambda frame: (frame.id + 1) * 1e-5)
    model = prmdb.open(tmp_path / "model.yaml", db={"part": parts})
    answer = model.query("Part.failed", method="sample").query("state == 'true'")
    expected = parts.rate * 0.999 + (1 - parts.rate) * 1e-6
    error_ratios = abs(answer.probability.to_numpy() - expected.to_numpy()) / answer.error.to_numpy()
    assert (error_ratios <= 1).mean() >= 0.95
    assert error_ratios.max() < 3
