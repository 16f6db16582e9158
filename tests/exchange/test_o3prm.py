"""Imported O3PRM models have the expected marginals."""

import csv
import gzip
import math
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median

import pytest

import prmdb
from exchange.marginal_helpers import (
    SAMPLES,
    assert_marginals_close,
    infer_marginals,
    infer_marginals_by_attribute,
    infer_marginals_by_instance,
)

COIN = "class Coin { boolean heads { [0.25, 0.75] }; }\n"


def import_o3prm(text, **options):
    Path("a.o3prm").write_text(text)
    return prmdb.import_model("a.o3prm", "out", **options)


@pytest.mark.parametrize("entry_index", range(17))
def test_agrum_systems_match_reference_marginals(data_directory, entry_index):
    directory = data_directory / "o3prm"
    entry = list(csv.DictReader((directory / "index.csv").read_text().splitlines()))[entry_index]
    classpath = [directory / entry["classpath"]] if entry["classpath"] else []
    model = prmdb.import_model(directory / entry["model"], "out", system=entry["system"] or None, classpath=classpath)
    expected = defaultdict(dict)
    for name, state, probability in list(csv.reader((directory / entry["marginals"]).read_text().splitlines()))[1:]:
        expected[name][state] = float(probability)
    assert len(expected) == int(entry["variables"])
    assert_marginals_close(
        (infer_marginals_by_instance if entry["system"] else infer_marginals_by_attribute)(model), expected
    )


def enumerate_hall_marginals(zero_power_priors):
    """Return the marginals of a hall's aggregates by enumeration. The last of `zero_power_priors` is the spare
    lamp's.
    """
    expected = defaultdict(lambda: defaultdict(float))
    lamps = [
        [
            (power, is_on, probability * ((0.1, 0.9) if power == 0 else (0.6, 0.4))[not is_on])
            for power, probability in enumerate((zero_power_prior, 0.5 - zero_power_prior, 0.25, 0.25))
            for is_on in (False, True)
        ]
        for zero_power_prior in zero_power_priors
    ]
    for (hall_power, prior), *states in product(enumerate((0.4, 0.3, 0.2, 0.1)), *lamps):
        (*powers, spare), on_flags, probabilities = zip(*states, strict=True)
        values = {
            "any": any(on_flags[:-1]),
            "all": all(on_flags),
            "bright": 3 in (*powers, hall_power),
            "dim": set(powers) == {1},
            "lit": ("pale", "bright", "dark")[min(sum(on_flags), 2)],
            "total": min(sum(powers) + hall_power, 3),
            "least": min(*powers, 2) + 2,
            "most": ("pale", "bright", "dark")[min(max(*powers, spare), 2)],
            "spread": max(*powers, hall_power) - min(*powers, hall_power),
            "middle": int(median(powers)),
            "centre": int(median([*powers, hall_power, spare])),
        }
        for name, value in values.items():
            expected[name][str(value).lower()] += prior * math.prod(probabilities)
    return expected


def test_aggregators_equal_enumeration():
    actual = infer_marginals_by_instance(prmdb.import_model(SAMPLES / "aggregators.o3prm", "out"))
    for hall, zero_power_priors in (("even", (0.1, 0.1, 0.3)), ("uneven", (0.1, 0.1, 0.45, 0.3))):
        assert_marginals_close(
            actual,
            {f"{hall}.{name}": marginal for name, marginal in enumerate_hall_marginals(zero_power_priors).items()},
            1e-12,
        )
    assert_marginals_close(
        actual, {"even.door": {"[0;90[": 0.3, "[90;180.5]": 0.7}, "even.draught": {"false": 0.31, "true": 0.69}}
    )


def test_aggregators_over_empty_set():
    names = {"exists": 0, "forall": 1, "count": 0, "sum": 0, "max": 0, "min": 2, "amplitude": 0, "median": 0}
    lines = [f"n {name} = {name}(coins.heads{', true' * (name in list(names)[:3])});" for name in names]
    model = import_o3prm(
        f"{COIN} type n int(0, 2); class Purse {{ Coin[] coins; {' '.join(lines)} }} system s {{ Purse p; }}"
    )
    assert_marginals_close(
        infer_marginals_by_attribute(model), {name: {str(state_index): 1} for name, state_index in names.items()}
    )


def test_several_interfaces_and_narrowed_types():
    actual = infer_marginals(prmdb.import_model(SAMPLES / "inheritance.o3prm", "out"))
    live = 0.3 * 0.5 + 0.7 * 0.9
    loud = live * 0.8
    expected = {
        ("Lathe", "lathe", "live"): {"fine": 0.5, "worn": 0.25, "broken": 0.25},
        ("Lathe", "lathe", "loud"): {"false": 0.4, "true": 0.6},
        ("Powered", "scope", "live"): {"false": 1 - live, "true": live},
        ("Scope", "scope", "sharp"): {"false": 0.6, "true": 0.4},
        ("Guard", "guard", "sees"): {"false": 0.25, "true": 0.75},
        ("Guard", "guard", "running"): {"0": 0.25 * (1 - live), "1": 0.36, "2": 0.75 * live},
        # Two of the three things share a room, which counts once.
        ("Guard", "guard", "warm_rooms"): {"0": 0.09, "1": 0.42, "2": 0.49},
    }
    assert_marginals_close(actual, expected, 1e-12)
    assert actual["Guard", "guard", "noises"]["3"] == pytest.approx(loud * loud * 0.3)


def test_reserved_and_colliding_names():
    model = import_o3prm("""
        type state labels(table, null, 007);
        class room { Printer main; boolean id { [0.5, 0.5] }; boolean ID { [0.1, 0.9] }; }
        class Device { room room; state select dependson room.ID { false: 1, 0, 0; true: 0, 0.5, 0.5; }; }
        class Printer extends Device { boolean else dependson room.id, select { *, *: 1, 0; true, 007: 0, 1; }; }
        system s { room r; Printer p; p.room = r; r.main = p; }""")
    expected = {"r.id": {"false": 0.5, "true": 0.5}, "r.ID_2": {"false": 0.1, "true": 0.9}}
    expected |= {"p.select": {"table": 0.1, "null": 0.45, "007": 0.45}, "p.else": {"false": 0.775, "true": 0.225}}
    assert_marginals_close(infer_marginals_by_instance(model), expected)


def test_large_cpt_and_legacy_type_syntax():
    probabilities = [index / 50 for index in range(40)]
    table = ", ".join(map(str, [*(1 - probability for probability in probabilities), *probabilities]))
    model = import_o3prm(f"""
        int(1, 40) day; type mood glum, gay; type grin extends mood thin: glum, wide: gay;
        class A {{ day d {{ [{", ".join(["0.025"] * 40)}] }}; grin g dependson d {{ [{table}] }};
                   boolean b dependson (mood) g {{ glum: 1, 0; gay: 0, 1; }}; }}""")
    assert infer_marginals_by_attribute(model)["b"]["true"] == pytest.approx(sum(probabilities) / 40)


def test_imports_are_found_on_the_classpath_and_read_once():
    Path("lib/coins").mkdir(parents=True)
    Path("lib/coins/fair.o3prm").write_text("import coins.bent; class Coin { boolean heads { [0.5, 0.5] }; }")
    Path("lib/coins/bent.o3prm.gz").write_bytes(gzip.compress(f"import coins.fair; {COIN}".encode()))
    text = "import coins.fair; system s { fair.Coin a; coins.bent.Coin b; }"
    with pytest.raises(prmdb.ModelError, match=r"(?s)a\.o3prm:1.*`classpath`"):
        import_o3prm(text)
    actual = infer_marginals_by_instance(import_o3prm(text, classpath="lib"))
    assert (actual["a.heads"]["true"], actual["b.heads"]["true"]) == pytest.approx((0.5, 0.75))
    with pytest.raises(prmdb.ModelError, match=r"may be coins\.fair\.Coin, coins\.bent\.Coin"):
        import_o3prm("import coins.fair; system s { Coin a; }", classpath="lib")


def test_system_is_selected_by_name():
    text = COIN + "system one { Coin a; }\nsystem two { Coin[2] b; }"
    assert infer_marginals_by_instance(import_o3prm(text, system="two")).keys() == {"b[0].heads", "b[1].heads"}
    with pytest.raises(prmdb.QuestionError, match="several systems: one, two"):
        import_o3prm(text)
    with pytest.raises(prmdb.QuestionError, match="did you mean two"):
        import_o3prm(text, system="twoo")


def test_classes_with_no_system_have_empty_tables():
    model = import_o3prm(COIN + "class Purse { Coin[] coins; boolean any = or(coins.heads); }")
    assert set(model.check().rows) == {0}
