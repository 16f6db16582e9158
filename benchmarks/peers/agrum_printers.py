"""The printer network in pyAgrum. Each job uses the engine that was fastest on it.

The ground network has an EXISTS node for each computer. With `shared`, each room has one chain of ORs instead.
"""

from collections import defaultdict
from functools import reduce
from typing import Any

import numpy as np

from benchmarks.clock import Clock
from benchmarks.oracles import printers
from benchmarks.oracles.printers import UNOBSERVED, Building, Scenarios, Variable, read_building
from benchmarks.peers.agrum import AgrumNetwork, get_true_probabilities, gum, make_boolean_cpt
from benchmarks.peers.storage import store_marginals
from benchmarks.workload import Answers, Job

Nodes = dict[str, list[int]]

# Fewer rebuild the tree too often, and more leave too much soft evidence in it.
SCENARIOS_PER_TREE = 100
SCENARIO_TIMEOUT = 10
# An exact zero would make the evidence hard, and so rebuild the junction tree.
NEARLY_CERTAIN = ([1.0, 1e-15], [1e-15, 1.0])
NO_EVIDENCE = [1.0, 1.0]


def compute_marginals(job: Job, clock: Clock, shared: bool) -> Answers:
    with clock.measure_run():
        building = read_building(job.db)
        network, nodes = _build_network(building, shared)
        engine = _set_evidence(gum.ShaferShenoyInference(network.net), building, nodes)
        engine.makeInference()
        probabilities = {name: get_true_probabilities(engine, members) for name, members in nodes.items()}
        store_marginals(job.get_temp_path(f"pyagrum_{shared}.duckdb"), probabilities)
    return Answers(probabilities)


def compute_one_marginal(job: Job, clock: Clock, variable: Variable) -> Answers:
    with clock.measure_run():
        building = read_building(job.db)
        network, nodes = _build_network(building, shared=False)
        target = nodes[variable[0]][variable[1]]
        engine = _set_evidence(gum.ShaferShenoyInference(network.net), building, nodes)
        engine.setTargets({target})
        return Answers({variable[0]: get_true_probabilities(engine, [target])})


def evaluate_scenarios(job: Job, clock: Clock, scenarios: Scenarios, shared: bool) -> Answers:
    """Evaluate `scenarios` in batches that share a junction tree, so that each scenario only changes soft evidence."""
    answers = {}
    with clock.measure_run():
        building = read_building(job.db)
        network, nodes = _build_network(building, shared)
        targets = [nodes[name][row] for name, row in scenarios.targets]
        observed = np.array(nodes["Computer.can_print"])[scenarios.computers]
        for index in clock.iterate_scenarios(SCENARIO_TIMEOUT, len(observed), SCENARIOS_PER_TREE):
            if index % SCENARIOS_PER_TREE == 0:
                engine_class = gum.ShaferShenoyInference if shared else gum.LazyPropagation
                engine = _set_evidence(engine_class(network.net), building, nodes)
                engine.setTargets(set(targets))
                for node in np.unique(observed[index : index + SCENARIOS_PER_TREE]).tolist():
                    engine.addEvidence(node, NO_EVIDENCE)
            for node, value in zip(observed[index].tolist(), scenarios.values[index], strict=True):
                engine.chgEvidence(node, NEARLY_CERTAIN[value])
            engine.makeInference()
            answers[f"scenario {index}"] = get_true_probabilities(engine, targets)
            for node in observed[index].tolist():
                engine.chgEvidence(node, NO_EVIDENCE)
    return Answers(answers)


def _build_network(building: Building, shared: bool) -> tuple[AgrumNetwork, Nodes]:
    printer_ok, computer_ok, can_print = map(
        make_boolean_cpt, (printers.PRINTER_OK, printers.COMPUTER_OK, printers.CAN_PRINT)
    )
    network = AgrumNetwork()
    power = network.add_cpt_node([], make_boolean_cpt(printers.POWER))
    nodes: Nodes = defaultdict(list, {"Power.live": [power]})
    printers_by_room = defaultdict(list)
    for room in building.printer_rooms.tolist():
        nodes["Printer.ok"].append(printer := network.add_cpt_node([power], printer_ok))
        printers_by_room[room].append(printer)
    if shared:
        for room, members in printers_by_room.items():
            printers_by_room[room] = [reduce(lambda left, right: network.add_exists_node([left, right]), members)]
    for room in building.computer_rooms.tolist():
        nodes["Computer.ok"].append(ok := network.add_cpt_node([power], computer_ok))
        nodes["Computer.has_printer"].append(has_printer := network.add_exists_node(printers_by_room[room]))
        nodes["Computer.can_print"].append(network.add_cpt_node([ok, has_printer], can_print))
    return network, nodes


def _set_evidence(engine: Any, building: Building, nodes: Nodes) -> Any:
    pairs = zip(nodes["Computer.can_print"], building.observations.tolist(), strict=True)
    engine.setEvidence({node: observation for node, observation in pairs if observation != UNOBSERVED})
    return engine
