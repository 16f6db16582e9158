"""A count of coins in pyAgrum, as a balanced tree of sums. Its COUNT node would need a table over all the coins."""

import time
from collections import deque

import numpy as np

from benchmarks.clock import Clock
from benchmarks.oracles.coins import read_biases
from benchmarks.peers.agrum import AgrumNetwork, get_true_probabilities, gum, make_boolean_cpt
from benchmarks.workload import Answers, Job


def query_count_and_posteriors(job: Job, clock: Clock) -> Answers:
    with clock.measure_run():
        start = time.perf_counter()
        network = AgrumNetwork()
        coins = [network.add_cpt_node([], make_boolean_cpt(bias)) for bias in read_biases(job.db)]
        sums = deque(coins)
        while len(sums) > 1:
            sums.append(network.add_sum_node([sums.popleft(), sums.popleft()]))
        count = _compute_marginal(network, sums[0])
        clock.notes.append(f"the count alone took {time.perf_counter() - start:.3g} s")
        engine = gum.ShaferShenoyInference(network.net)
        engine.setTargets(set(coins))
        engine.setEvidence({sums[0]: len(coins) // 2})
        heads = get_true_probabilities(engine, coins)
    return Answers({"count": count, "Coin.heads": heads})


def _compute_marginal(network: AgrumNetwork, node: int) -> np.ndarray:
    engine = gum.ShaferShenoyInference(network.net)
    engine.setTargets({node})
    return np.array(engine.posterior(node).tolist())
