"""For any input, the loader and the parsers return a valid value or raise a PrmdbError with a location and a fix."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlglot import exp

from prmdb.errors import PrmdbError, SeveralErrors
from prmdb.model.edits import parse_assignment, parse_likelihood
from prmdb.model.expressions import parse_expression
from prmdb.model.loader import load_model
from prmdb.model.queries import parse_query
from prmdb_sql.build import render

deterministic_settings = settings(max_examples=300, derandomize=True, database=None, deadline=None)

SQL_WORDS = """
    a b.c S[1] "q" 'x' '' 1 0.5 1e - + * / // ** ^ % = < > <> || , . :: : := -> ->> => ? $ @ ; ~ ! ( ) [ ] { }
    () (a) [1]
    CASE WHEN THEN ELSE END NOT AND OR IS NULL TRUE IN BETWEEN LIKE ESCAPE INTERVAL DAY DATE AS INT DECIMAL STRUCT
    DISTINCT FILTER WHERE OVER SELECT FROM FOR WITH VALUES JOIN ON UNION ORDER BY GROUP LIMIT ALL ANY MAP ARRAY COLLATE
    lambda cast extract trim substring position overlay sum min if abs range strftime date_trunc
"""
SQL_SAMPLES = [
    "CASE WHEN a . b THEN - 1 ELSE sum ( c ) FILTER ( WHERE d IS NOT NULL ) END",
    "cast ( a AS DECIMAL ( 4 , 2 ) ) + extract ( year FROM d + INTERVAL 1 DAY ) :: INT",
    "trim ( BOTH 'x' FROM s ) NOT IN ( [ 1 , 2 ] [ a ] , MAP { 'a' : 1 } [ b ] )",
    "S [ 1 , x ] . a = low : 0.5 , 'high' : 2",
    "SELECT a , count ( * ) AS n FROM range ( 3 ) t ( a ) JOIN u ON a < b WHERE a IN ( SELECT 1 ) GROUP BY ALL",
]
MODEL = """\
database: data
parameters: {rate: 0.5}
classes:
  A:
    rows: [{id: 1, n: 2.5}]
    key: [id]
    attributes:
      x: &x {states: {from: 0, to: 2}, p: {poisson: rate}, private: true}
      y:
        states: [low, high]
        observed: n
        p:
          - x = 0: {low: 1}
          - x = 1: {weights: {high: 2}}
          - x = 2: {table: t, on: {x: x}}
          - else: {ordered_logit: x, cuts: [0]}
  B:
    sql: SELECT 1 AS id
    references:
      a: {to: A, via: id, inverse: b, fill: none}
    attributes: {z: {value: a.x}, w: *x}
  C: {extends: A, where: n > 1, attributes: {y: {p: {weights: state}}}}
"""
YAML_WORDS = """
    [] {} [a] [[a]] {a:} null ~ true 1 -1 007 1.5 1e400 .nan '' "\\0" "\\ud800" ! !x !!str !!int &x *x
    << ? : - | >
    , [ ] { } # % A B C else states p value weights table on cuts poisson from to extends rows sql (
"""


@st.composite
def mutate_tokens(draw, tokens, replacements):
    tokens = list(tokens)
    for _ in range(draw(st.integers(1, 3))):
        index = draw(st.integers(0, len(tokens)))
        tokens[index : index + draw(st.integers(0, 2))] = draw(st.lists(st.sampled_from(replacements), max_size=2))
    return tokens


sql_texts = st.one_of(
    st.text(max_size=20),
    st.lists(st.sampled_from(SQL_WORDS.split()), max_size=6).map(" ".join),
    *(mutate_tokens(sample.split(), SQL_WORDS.split()).map(" ".join) for sample in SQL_SAMPLES),
)


@st.composite
def mutate_model_value(draw):
    """The model with one word or one flow collection replaced, which mostly leaves it valid YAML."""
    spans = [match.span() for pattern in (r"[\w.]+", r"\{[^{}]*\}|\[[^][]*\]") for match in re.finditer(pattern, MODEL)]
    start, stop = draw(st.sampled_from(spans))
    return MODEL[:start] + draw(st.sampled_from(YAML_WORDS.split())) + MODEL[stop:]


model_files = st.one_of(
    st.binary(max_size=30),
    mutate_model_value().map(str.encode),
    mutate_tokens(re.findall(r"\w+|\W", MODEL), [*YAML_WORDS.split(), " ", "\n"]).map("".join).map(str.encode),
)


def try_parse(parser, *arguments):
    try:
        return parser(*arguments)
    except PrmdbError as error:
        for single_error in error.errors if isinstance(error, SeveralErrors) else [error]:
            assert single_error.place and single_error.problem and single_error.fix
        return None


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "model.yaml"


def test_unmutated_model_is_valid(load_yaml):
    assert list(load_yaml(MODEL).classes) == ["a", "b", "c"]


@deterministic_settings
@given(sql_texts)
def test_expressions(text):
    if expression := try_parse(parse_expression, text, "here"):
        assert not expression.tree.find(exp.Column)
        assert {placeholder.name for placeholder in expression.tree.find_all(exp.Placeholder)} == set(expression.chains)
        assert render(expression.tree)


@deterministic_settings
@given(sql_texts)
def test_edits(text):
    try_parse(parse_assignment, text, "here")
    if likelihood := try_parse(parse_likelihood, text, "here"):
        assert max(likelihood[1].values()) > 0


@deterministic_settings
@given(st.sampled_from(["", "SELECT ", "FROM "]), sql_texts)
def test_queries(start, text):
    if query := try_parse(parse_query, start + text, lambda line: "here"):
        assert render(query)


@deterministic_settings
@given(model_files)
def test_model_files(path, content):
    path.write_bytes(content)
    if model := try_parse(load_model, path):
        assert model.classes
