"""The pedigree model in pyAgrum, with one network per family, because the full network does not fit in memory."""

from graphlib import TopologicalSorter

import numpy as np
import pandas as pd

from benchmarks.clock import Clock
from benchmarks.peers.agrum import AgrumNetwork, get_true_probabilities, gum, make_boolean_cpt
from benchmarks.peers.storage import store_marginals
from benchmarks.workload import Answers, Job

FOUNDER_ALLELE = make_boolean_cpt(0.02)
INHERITED_ALLELE = make_boolean_cpt([0, 0.5, 1])
COPIES = np.eye(3)[[[0, 1], [1, 2]]]
AFFECTED = make_boolean_cpt([0.08, 0.6, 0.6])


def compute_marginals(job: Job, clock: Clock) -> Answers:
    with clock.measure_run():
        people = pd.read_csv(job.db, usecols=["id", "fatherid", "motherid", "famid", "sex", "cancer"])
        people["seen"] = people.cancer.where(people.sex == "F").fillna(-1).astype(int)
        rows = np.concatenate([_solve_family(family) for _, family in people.groupby("famid")])
        rows = rows[rows[:, 0].argsort()]
        probabilities = {
            "Person.from_father": rows[:, 1],
            "Person.from_mother": rows[:, 2],
            "Person.affected": rows[:, 3],
            "Person.copies": rows[:, 4:],
        }
        store_marginals(job.get_temp_path("pyagrum.duckdb"), probabilities)
    return Answers(probabilities)


def _solve_family(family: pd.DataFrame) -> np.ndarray:
    """Return a row per person: the id, three Boolean marginals, and the probabilities of the three states of
    `copies`.
    """
    parents = dict(zip(family.id.tolist(), family[["fatherid", "motherid"]].to_numpy().tolist(), strict=True))
    network = AgrumNetwork()
    copies: dict[int, int] = {}
    booleans: dict[int, list[int]] = {}
    # Person 0 stands for every parent who is not in the data.
    for person in filter(None, TopologicalSorter(parents).static_order()):
        alleles = [
            network.add_cpt_node([copies[parent]], INHERITED_ALLELE)
            if parent
            else network.add_cpt_node([], FOUNDER_ALLELE)
            for parent in parents[person]
        ]
        copies[person] = network.add_cpt_node(alleles, COPIES)
        booleans[person] = [*alleles, network.add_cpt_node([copies[person]], AFFECTED)]
    engine = gum.ShaferShenoyInference(network.net)
    engine.setEvidence(
        {
            booleans[person_id][2]: observation
            for person_id, observation in zip(parents, family.seen, strict=True)
            if observation >= 0
        }
    )
    engine.makeInference()
    return np.array(
        [
            [
                person_id,
                *get_true_probabilities(engine, booleans[person_id]),
                *engine.posterior(copies[person_id]).tolist(),
            ]
            for person_id in parents
        ]
    )
