"""Small loopy models, like those that need sampling at full size. Each builder returns a case and its query targets."""

from fractions import Fraction
from itertools import permutations, product
from random import Random

from oracle.case import Attribute, Case, Class, Reference, Table
from oracle.distributions import Bernoulli, OrderedLogit, WeightFunction
from oracle.expressions import AttributeRead, Constant, Parameter, apply_operator, if_else, parse_chain
from oracle.values import make_levels


def _make_id_table(count):
    return Table({"id": "INTEGER"}, [{"id": number} for number in range(count)])


def _make_gaussian_attribute(states):
    weight = apply_operator("exp", apply_operator("/", apply_operator("pow", Parameter("state"), 2), -4))
    return Attribute(states, ((None, WeightFunction(weight)),))


def _make_link_class(first, second, attribute, outcomes):
    """Return the class and table of a link between two rows. `first` and `second` are (reference name, target class)
    pairs.
    """
    columns = [f"{name}_id" for name, _ in (first, second)]
    rows = [dict(zip([*columns, "result"], [*pair, outcome], strict=True)) for pair, outcome in outcomes.items()]
    references = {name: Reference(to, (f"{name}_id",)) for name, to in (first, second)}
    table = Table(dict.fromkeys(columns, "INTEGER") | {"result": "VARCHAR"}, rows)
    return Class("pair", tuple(columns), references, {"result": attribute}), table


def _make_ordinal_attribute(states, score):
    cuts = (Constant(Fraction(-3, 5)), Constant(Fraction(3, 5)))
    return Attribute(make_levels(*states), ((None, OrderedLogit(score, cuts)),))


def build_league_case():
    """Build a double round-robin league of five teams with one unplayed game."""
    rng, states = Random(1), ("away", "draw", "home")
    results = {pair: rng.choice(states) for pair in permutations(range(5), 2)} | {(0, 1): None}
    score = apply_operator(
        "*", Fraction(1, 2), apply_operator("-", parse_chain("host.strength"), parse_chain("guest.strength"))
    )
    game, games = _make_link_class(("host", "Team"), ("guest", "Team"), _make_ordinal_attribute(states, score), results)
    team = Class("team", attributes={"strength": _make_gaussian_attribute((-1, 0, 1, 2))})
    case = Case({"Team": team, "Game": game}, {"team": _make_id_table(5), "pair": games})
    return case, [AttributeRead.of("Team", None, "strength"), AttributeRead.of("Game", (0, 1), "result")]


def build_ratings_case():
    """Build a case in which four raters rate four films, with one rating missing."""
    rng, states = Random(2), ("poor", "fair", "good")
    results = {pair: rng.choice(states) for pair in product(range(4), repeat=2)} | {(0, 0): None}
    score = apply_operator("+", parse_chain("film.quality"), if_else(parse_chain("rater.kind"), 1, -1))
    rating, rows = _make_link_class(
        ("rater", "Rater"), ("film", "Film"), _make_ordinal_attribute(states, score), results
    )
    rater = Class("rater", attributes={"kind": Attribute(cases=((None, Bernoulli(Constant(Fraction(1, 2)))),))})
    film = Class("film", attributes={"quality": _make_gaussian_attribute((-1, 0, 1))})
    case = Case(
        {"Rater": rater, "Film": film, "Rating": rating},
        {"rater": _make_id_table(4), "film": _make_id_table(4), "pair": rows},
    )
    return case, [
        AttributeRead.of("Rater", None, "kind"),
        AttributeRead.of("Film", None, "quality"),
        AttributeRead.of("Rating", (0, 0), "result"),
    ]
