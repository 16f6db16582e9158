"""CSV values such as 1.1 and 1.10 are equal as numbers but distinct as keys."""

from pathlib import Path

import pytest

import prmdb

SECTIONS = "id,hard,price\n1,,1.5\n1.1,true,1.50\n1.10,false,2\n"
CLASSES = """
classes:
  Section: {{{rows}, attributes: {{hard: {{p: 0.5}}}}}}
  Page:
    table: page
    references: {{section: {{to: Section, via: part, fill: none}}}}
    attributes: {{read: {{p: [section.hard: 0.1, else: 0.9]}}}}
"""


@pytest.fixture
def open_csv_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def open_model(text, **tables):
        for name, content in tables.items():
            Path(f"{name}.csv").write_text(content)
        Path("m.yaml").write_text(text)
        return prmdb.open("m.yaml", db=".")

    return open_model


@pytest.mark.parametrize(
    ("parts", "expected"), [("1.10", [0.9]), ("1.1", [0.1]), ("1 1.1", [0.5, 0.1]), ("1.1 NA 1.10", [0.1, 0.9, 0.9])]
)
def test_reference_matches_key_as_text(open_csv_model, parts, expected):
    pages = "id,part\n" + "".join(f"{index},{part}\n" for index, part in enumerate(parts.split()))
    model = open_csv_model(CLASSES.format(rows="table: section"), section=SECTIONS, page=pages)
    assert list(model.query("Page.read").probability[1::2]) == pytest.approx(expected)
    assert list(model.query("Section.hard", where="price = 1.5").variable[::2]) == [
        "Section[1].hard",
        "Section[1.1].hard",
    ]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT DISTINCT topic AS id FROM page",
        "SELECT DISTINCT unnest([part, topic]) AS id FROM page",
        "SELECT part AS id FROM page UNION SELECT topic FROM page",
    ],
)
def test_keys_selected_by_sql_stay_distinct(open_csv_model, query):
    model = open_csv_model(CLASSES.format(rows=f"sql: '{query}'"), page="id,part,topic\n1,1.1,1.10\n2,1.1,1.1\n")
    assert list(model.check().rows) == [2, 2]


def test_text_states_and_texts_are_matched_as_written(open_csv_model):
    attributes = "{version: {states: ['1.1', '1.10'], p: {weights: 1}}, new: {value: api = '2.10'}}"
    model = open_csv_model(
        f"classes: {{T: {{table: t, attributes: {attributes}}}}}", t="version,api\n1.10,2.1\n1.1,2.10\n"
    )
    assert list(model.query("T.version").probability) == [0, 1, 1, 0]
    assert list(model.query("T.new").query("probability == 1").state) == ["false", "true"]


def test_key_used_in_arithmetic_is_numeric(open_csv_model):
    model = open_csv_model("classes: {Dose: {table: t, key: mg, attributes: {works: {p: mg / 2}}}}", t="mg\n0.50\n1\n")
    assert list(model.query("Dose.works").probability[1::2]) == [0.25, 0.5]


def test_init_infers_decimal_like_keys(open_csv_model):
    open_csv_model(CLASSES.format(rows="table: section"), section=SECTIONS, page="id,section_id\n1,1.10\n")
    assert prmdb.init(".").set_index("class").loc["Page"].references == "section"
    assert list(prmdb.open("model.yaml").query("Page[1].section.hard").probability) == [1, 0]


def test_a_stored_table_is_looked_up_by_the_key_as_written(open_csv_model):
    text = CLASSES.format(rows="table: section").replace(
        "{p: [section.hard: 0.1, else: 0.9]}", "{p: {table: odds, on: {topic: section}}}, sub: {value: part LIKE '%.%'}"
    )
    odds = "topic,state,probability\n1.1,true,1\n1.10,true,0.25\n1.10,false,0.75\n"
    model = open_csv_model(text, section=SECTIONS, page="id,part\n1,1.1\n2,1.10\n", odds=odds)
    assert list(model.query("Page.read").probability[1::2]) == [1, 0.25]


LEVELS = "states: [low, high], p: {weights: 1}"
HIGH = "CASE WHEN {} THEN 'high' ELSE 'low' END"


@pytest.mark.parametrize(
    "item",
    [
        f'table: item, attributes: {{price: {{{LEVELS}, observed: "{HIGH.format("price > 9.5")}"}}}}',
        f'sql: "SELECT id, {HIGH.format("price > cost")} AS price, 0 AS n FROM item", '
        f"attributes: {{price: {{{LEVELS}}}, cost: {{{LEVELS}}}}}",
        f'sql: "SELECT id, {HIGH.format("row_number() OVER (ORDER BY price DESC) = 1")} AS price FROM item", '
        f"attributes: {{price: {{{LEVELS}}}}}",
        f'sql: "SELECT id, {HIGH.format("p > c")} AS price FROM (SELECT id, price AS p, cost AS c FROM item)", '
        f"attributes: {{price: {{{LEVELS}}}, cost: {{{LEVELS}}}}}",
    ],
)
def test_numeric_column_keeps_type_with_same_named_text_attribute(open_csv_model, item):
    model = open_csv_model(f"classes: {{Item: {{{item}}}}}", item="id,price,cost\n1,10.50,9.25\n2,9.00,10.00\n")
    assert list(model.query("Item.price").probability) == [0, 1, 1, 0]
