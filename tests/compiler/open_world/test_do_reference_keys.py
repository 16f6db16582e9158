"""`do` on a reference accepts a key in every spelling that a query accepts."""

import pytest

import prmdb

MODEL = """
classes:
  Venue:
    rows:
      - {city: Ash, hall: Red Oak, odds: 0.1}
      - {city: "St John's", hall: "a, b", odds: 0.2}
      - {city: Ash, hall: "x]", odds: 0.3}
    key: [city, hall]
  Concert:
    references: {venue: {to: Venue}}
    attributes: {sold_out: {p: venue.odds}}
"""


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("Venue[Ash, 'Red Oak']", 0.1),
        ("venue['Ash', Red Oak]", 0.1),
        ("Ash, Red Oak", 0.1),
        ("Venue['St John''s', 'a, b']", 0.2),
        ("Venue[Ash, 'x]']", 0.3),
    ],
)
def test_do_resolves_quoted_key_parts(tmp_path, value, expected):
    (tmp_path / "model.yaml").write_text(MODEL)
    result = prmdb.open(tmp_path / "model.yaml").query("c.sold_out", new="c=Concert", do=f"c.venue = {value}")
    assert result.probability.tolist() == pytest.approx([1 - expected, expected])
