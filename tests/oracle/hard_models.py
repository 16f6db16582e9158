"""Seeded models on which Gibbs sampling mixes slowly, with closed-form posteriors.

Every model has a dense core of exchangeable variables, so its posterior is a sum over counts.
"""

import math
import random
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp, softmax
from scipy.stats import binom


class HardModel(NamedTuple):
    """A model's YAML `text`. `expected` maps each Boolean query to its posterior probability."""

    text: str
    expected: dict[str, float]


def format_pairs(target, size, condition, matching, otherwise=0.5, group_size=None):
    """Return a class with an observed row for each pair of `target` rows within one group."""
    group_size = group_size or size
    return f"""
  Pair:
    sql: >
      SELECT a.range AS a_id, b.range AS b_id, true AS seen FROM range({size}) a, range({size}) b
      WHERE a.range < b.range AND a.range // {group_size} = b.range // {group_size}
    references: {{a: {{to: {target}, via: a_id}}, b: {{to: {target}, via: b_id}}}}
    attributes: {{seen: {{p: [{{"{condition}": {matching:.15f}}}, {{else: {otherwise}}}]}}}}
"""


def format_plants(attributes, hot, size, coupling, plant_count=1, is_connected=False):
    """Return plants with `size` units each. A pair of hot units multiplies the likelihood by exp(`coupling`)."""
    total = size * plant_count
    return f"""
classes:
  Plant:
    sql: SELECT range AS id FROM range({plant_count})
    attributes: {{{attributes}}}
  Unit:
    sql: SELECT range AS id, range // {size} AS plant_id, true AS alarm FROM range({total})
    references: {{plant: {{to: Plant, via: plant_id}}}}
    attributes:
      hot: {{p: "{hot}"}}
      alarm: {{p: [{{hot: 0.6}}, {{else: 0.4}}]}}
""" + format_pairs(
        "Unit", total, "a.hot AND b.hot", 0.5 * math.exp(coupling), group_size=total if is_connected else size
    )


def compute_count_weights(hot_probability, size):
    """Return the log weight of each count of hot units, with their alarms."""
    counts = np.arange(size + 1)
    return binom.logpmf(counts, size, hot_probability) + counts * math.log(0.6 / 0.4)


def compute_log_likelihood(hot_probability, size, coupling):
    counts = np.arange(size + 1)
    return logsumexp(compute_count_weights(hot_probability, size) + coupling * counts * (counts - 1) / 2)


def choose_prior(generator, size, coupling):
    """Return the prior of a cause that raises `hot` from 0.4 to 0.95, and its posterior, which is drawn first."""
    log_odds = generator.uniform(-3, 3)
    log_ratio = compute_log_likelihood(0.95, size, coupling) - compute_log_likelihood(0.4, size, coupling)
    return float(softmax([0, log_odds - log_ratio])[1]), float(softmax([0, log_odds])[1])


def build_rare_cause(generator):
    """Build a model with a rare cause whose parent is a root that is summed out."""
    size, coupling = generator.randint(50, 80), generator.uniform(-0.002, 0.002)
    prior, posterior = choose_prior(generator, size, coupling)
    attributes = f"aged: {{p: 0.25}}, fault: {{p: [{{aged: {2.5 * prior:.15e}}}, {{else: {0.5 * prior:.15e}}}]}}"
    text = format_plants(attributes, "CASE WHEN plant.fault THEN 0.95 ELSE 0.4 END", size, coupling)
    aged = posterior * 0.625 + (1 - posterior) * 0.25 * (1 - 2.5 * prior) / (1 - prior)
    return HardModel(text, {"Plant[0].fault": posterior, "Plant[0].aged": aged})


def build_derived_cause(generator):
    """Build a model whose hub is the conjunction of two causes."""
    size, coupling = generator.randint(40, 60), generator.uniform(-0.002, 0.002)
    prior, posterior = choose_prior(generator, size, coupling)
    root = math.sqrt(prior)
    attributes = f"leak: {{p: {root:.15e}}}, spark: {{p: {root:.15e}}}, fault: {{value: leak AND spark}}"
    text = format_plants(attributes, "CASE WHEN plant.fault THEN 0.95 ELSE 0.4 END", size, coupling)
    leak = posterior + (1 - posterior) * root / (1 + root)
    return HardModel(text, {"Plant[0].fault": posterior, "Plant[0].leak": leak})


def build_competing_causes(generator):
    """Build a model with three rare hubs that explain each other away."""
    size, coupling = generator.randint(50, 70), generator.uniform(0, 0.002)
    priors = [generator.uniform(1, 4) * 1e-5 for _ in range(3)]
    attributes = ", ".join(f"cause{index}: {{p: {prior:.15e}}}" for index, prior in enumerate(priors))
    hot = "CASE WHEN plant.cause0 OR plant.cause1 OR plant.cause2 THEN 0.95 ELSE 0.4 END"
    states = np.array(list(product([False, True], repeat=3)))
    log_likelihoods = [compute_log_likelihood(0.95 if state.any() else 0.4, size, coupling) for state in states]
    posterior = softmax(np.log(np.where(states, priors, 1 - np.array(priors))).sum(axis=1) + log_likelihoods)
    expected = {f"Plant[0].cause{index}": float(posterior @ states[:, index]) for index in range(3)}
    return HardModel(format_plants(attributes, hot, size, coupling), expected)


def build_many_state_hub(generator):
    """Build a model in which one of the hub's many states raises the probability of `hot`."""
    size, coupling, state_count = generator.randint(40, 60), generator.uniform(-0.002, 0.002), generator.randint(12, 40)
    prior, posterior = choose_prior(generator, size, coupling)
    special, weight = generator.randint(2, state_count), prior / (1 - prior) * (state_count - 1)
    weights = f"CASE WHEN state = {special} THEN {weight:.15e} ELSE 1 END"
    attributes = f"regime: {{states: {{from: 1, to: {state_count}}}, p: {{weights: {weights}}}}}"
    text = format_plants(attributes, f"CASE WHEN plant.regime = {special} THEN 0.95 ELSE 0.4 END", size, coupling)
    expected = {f"Plant[0].regime = {special}": posterior, "Plant[0].regime = 1": (1 - posterior) / (state_count - 1)}
    return HardModel(text, expected)


def build_independent_hubs(generator):
    size, coupling, plant_count = generator.randint(30, 40), generator.uniform(-0.002, 0.002), generator.randint(8, 12)
    prior, posterior = choose_prior(generator, size, coupling)
    hot = "CASE WHEN plant.fault THEN 0.95 ELSE 0.4 END"
    text = format_plants(f"fault: {{p: {prior:.15e}}}", hot, size, coupling, plant_count)
    return HardModel(text, {f"Plant[{index}].fault": posterior for index in range(plant_count)})


def build_coupled_hubs(generator):
    """Build a model in which the units of all plants form one core, with a mode for each set of faulty plants."""
    size, coupling, plant_count = 20, generator.uniform(-0.001, 0.001), generator.randint(6, 7)
    prior = generator.uniform(0.005, 0.03)
    counts, log_weights = np.arange(size * plant_count + 1), []
    for faulty_count in range(plant_count + 1):
        faulty = compute_count_weights(0.95, size * faulty_count)
        healthy = compute_count_weights(0.4, size * (plant_count - faulty_count))
        total = np.convolve(np.exp(faulty), np.exp(healthy)) @ np.exp(coupling * counts * (counts - 1) / 2)
        log_weights.append(binom.logpmf(faulty_count, plant_count, prior) + math.log(total))
    posterior = float(softmax(log_weights) @ np.arange(plant_count + 1)) / plant_count
    hot = "CASE WHEN plant.fault THEN 0.95 ELSE 0.4 END"
    text = format_plants(f"fault: {{p: {prior:.15e}}}", hot, size, coupling, plant_count, is_connected=True)
    return HardModel(text, {f"Plant[{index}].fault": posterior for index in range(2)})


def build_threshold_count(generator):
    """Build a model whose observation is likely only if an aggregate is far in its tail, with no gradient
    towards it.
    """
    size, probability = generator.randint(25, 35), generator.uniform(0.4, 0.6)
    threshold, odds = size - generator.randint(0, 2), math.exp(generator.uniform(-2, 2))
    prior = binom.sf(threshold - 1, size, probability)
    text = f"""
classes:
  Coin:
    sql: SELECT range AS id FROM range({size})
    attributes: {{up: {{p: {probability:.15f}}}}}
  Judge:
    rows: [{{id: 0, surprised: true}}]
    attributes:
      heads: {{value: count_if(Coin.up)}}
      surprised: {{p: [{{heads >= {threshold}: 0.5}}, {{else: {0.5 * prior / (1 - prior) / odds:.15e}}}]}}
"""
    return HardModel(text, {f"Judge[0].heads >= {threshold}": odds / (1 + odds)})


def format_people(size, label_count, coupling, weights="1"):
    return f"""
classes:
  Person:
    sql: SELECT range AS id FROM range({size})
    attributes: {{camp: {{states: {{from: 1, to: {label_count}}}, p: {{weights: "{weights}"}}}}}}
""" + format_pairs("Person", size, "a.camp = b.camp", 0.5 * math.exp(coupling))


def compute_first_label_counts(size, label_count, coupling, log_bias=0.0):
    """Return the posterior of the number of people with label 1, in a Potts model on the complete graph."""
    counts = np.arange(size + 1)
    log_terms = coupling * counts * (counts - 1) / 2 - gammaln(counts + 1)
    others = np.where(counts == 0, 0.0, -np.inf)
    for _ in range(label_count - 1):
        others = np.array([logsumexp(others[: total + 1] + log_terms[total::-1]) for total in counts])
    return softmax(log_terms + log_bias * counts + others[::-1])


def build_phase_transition(generator):
    """Build a Potts model near its first-order transition, where the disordered and ordered modes all have mass."""
    size, label_count = generator.randint(60, 90), generator.randint(5, 10)
    critical = 2 * (label_count - 1) / (label_count - 2) * math.log(label_count - 1)
    coupling = critical * generator.uniform(0.99, 1.05) / size
    counts, posterior = np.arange(size + 1), compute_first_label_counts(size, label_count, coupling)
    agreement = label_count * float(posterior @ (counts * (counts - 1))) / size / (size - 1)
    expected = {"Person[0].camp = Person[1].camp": agreement, "Person[0].camp = 1": 1 / label_count}
    return HardModel(format_people(size, label_count, coupling), expected)


def build_biased_order(generator):
    """Build a Potts model with well-separated ordered modes of unequal mass."""
    size, label_count = generator.randint(30, 50), generator.randint(2, 5)
    coupling, log_bias = generator.uniform(6, 12) / size, generator.uniform(-2, 2) / size
    posterior = compute_first_label_counts(size, label_count, coupling, log_bias)
    text = format_people(size, label_count, coupling, f"CASE WHEN state = 1 THEN {math.exp(log_bias):.15e} ELSE 1 END")
    return HardModel(text, {"Person[0].camp = 1": float(posterior @ np.arange(size + 1)) / size})


def format_communities(size, label_count, affinity):
    """Return planted communities. Each permutation of the labels is a mode, and no constant start is near one."""
    return f"""
classes:
  Person:
    sql: SELECT range AS id FROM range({size})
    attributes: {{camp: {{states: {{from: 1, to: {label_count}}}, p: {{weights: 1}}}}}}
  Pair:
    sql: >
      SELECT a.range AS a_id, b.range AS b_id, a.range % {label_count} = b.range % {label_count} AS friendly
      FROM range({size}) a, range({size}) b WHERE a.range < b.range
    references: {{a: {{to: Person, via: a_id}}, b: {{to: Person, via: b_id}}}}
    attributes: {{friendly: {{p: [{{a.camp = b.camp: {affinity}}}, {{else: {1 - affinity:.6f}}}]}}}}
"""


def build_label_switching(generator, label_count=None):
    label_count = label_count or generator.randint(2, 4)
    text = format_communities(label_count * generator.randint(8, 12), label_count, affinity=0.7)
    return HardModel(text, {"Person[0].camp = 1": 1 / label_count, "Person[1].camp = 2": 1 / label_count})


BUILDERS = {
    "rare_cause": build_rare_cause,
    "derived_cause": build_derived_cause,
    "competing_causes": build_competing_causes,
    "many_state_hub": build_many_state_hub,
    "independent_hubs": build_independent_hubs,
    "coupled_hubs": build_coupled_hubs,
    "threshold_count": build_threshold_count,
    "phase_transition": build_phase_transition,
    "biased_order": build_biased_order,
    "label_switching": build_label_switching,
}


def build_hard_model(family, seed):
    return BUILDERS[family](random.Random(f"{family} {seed}"))
