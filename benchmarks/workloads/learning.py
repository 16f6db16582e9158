"""em-alarm: every CPT of the ALARM network, learned from 10,000 sampled rows with 20% of the cells missing.

Both sides read one CSV file and start from the graph alone. prmdb runs `learn` to convergence and writes the model;
pyAgrum must confirm the log likelihood that it reports. pyAgrum's EM, with a prior of about the same weight, would far
exceed the timeout. It runs inference per row, so it gets 1/20 of the rows and its time is multiplied by 20. It stops at
a loose tolerance, and on those rows must come within 0.5% of prmdb's log likelihood. pgmpy is not compared, because its
EM drops every row with a missing value.
"""

import gzip
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import prmdb_side
from benchmarks.checks import MAX_RMS_DIFFERENCE
from benchmarks.clock import Clock
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload, require_speedup

NETWORK = "data/bif/alarm.bif.gz"
ROW_COUNT, MISSING_FRACTION, LIKELIHOOD_TOLERANCE = 10_000, 0.2, 5e-3
PEER_SCALE_FACTOR, PEER_PRIOR, PEER_TOLERANCE = 20, 1 / 3, 1e-2


def _load_network(directory: Path) -> Any:
    import pyagrum as gum  # type: ignore[import-untyped]

    return gum.loadBN(str(directory / "alarm.bif"))


def prepare_job(config: JobConfig) -> Job:
    directory, generator = config.directory, np.random.default_rng(config.seed)
    (directory / "alarm.bif").write_bytes(gzip.decompress((config.data_directory / NETWORK).read_bytes()))
    network, row_count, samples, cells, attributes = (
        _load_network(directory),
        100 if config.tiny else ROW_COUNT,
        dict[str, Any](),
        {},
        {},
    )
    for node in network.topologicalOrder():
        name, *parents = network.cpt(node).names
        probabilities = network.cpt(node).toarray()[tuple(samples[parent] for parent in reversed(parents))]
        samples[name] = (generator.random((row_count, 1)) > np.cumsum(probabilities, axis=-1)[..., :-1]).sum(axis=1)
        states = [f"s{index}" for index in range(probabilities.shape[-1])]
        cells[name] = np.where(generator.random(row_count) < MISSING_FRACTION, "", np.array(states)[samples[name]])
        attributes[name] = {"states": states, "parents": parents[::-1]}
    pd.DataFrame(cells).to_csv(directory / "patients.csv", index=False)
    model = {"classes": {"Patient": {"table": "patients", "attributes": attributes}}}
    (directory / "model.yaml").write_text(json.dumps(model, indent=1), encoding="utf-8")
    return Job(config, directory / "model.yaml", directory / "patients.csv")


def _build_structure(job: Job) -> Any:
    import pyagrum as gum

    attributes, network = json.loads(job.model.read_text())["classes"]["Patient"]["attributes"], gum.BayesNet()
    for name, attribute in attributes.items():
        network.add(gum.LabelizedVariable(name, "", attribute["states"]))
        for parent in reversed(attribute["parents"]):
            network.addArc(parent, name)
    return network


def _compute_log_likelihood(network: Any, job: Job) -> Answers:
    import pyagrum as gum

    gum.setNumberOfThreads(1)
    engine, total = gum.LazyPropagation(network), 0.0
    for row in pd.read_csv(job.db, keep_default_na=False).to_dict("records"):
        engine.setEvidence({name: state for name, state in row.items() if state})
        total += np.log(engine.evidenceProbability())
    return Answers({"log likelihood": np.array([total])})


def _get_reported_log_likelihood(job: Job, relative_tolerance: float) -> Answers:
    """Return the log likelihood that `learn` reports, with an error that allows `relative_tolerance`."""
    note = prmdb_side.open_model(job).learn(job.get_temp_path("again.yaml"), seed=job.config.seed).attrs["notes"][0]
    total = float(note.split()[-1].rstrip(".").replace(",", ""))
    return Answers({"log likelihood": np.array([total])}, relative_tolerance * abs(total) / MAX_RMS_DIFFERENCE)


def _make_subset_job(job: Job) -> Job:
    (directory := job.get_temp_path("first")).mkdir(exist_ok=True)
    row_count = 5 if job.config.tiny else ROW_COUNT // PEER_SCALE_FACTOR
    pd.read_csv(job.db, nrows=row_count).to_csv(directory / job.db.name, index=False)
    return job._replace(db=directory / job.db.name)


def run_learn(job: Job, clock: Clock) -> Answers:
    with clock.measure_run():
        fitted = prmdb_side.open_model(job).learn(job.get_temp_path("fitted.yaml"), seed=job.config.seed)
    network, values = _build_structure(job), dict(zip(fitted.parameter, fitted.value, strict=True))
    for name in network.names():
        table = np.zeros(network.cpt(name).toarray().shape)
        for *parent_states, state in np.ndindex(table.shape):
            tests = [
                f"{parent} = 's{index}'"
                for parent, index in zip(network.cpt(name).names[:0:-1], parent_states, strict=True)
            ]
            key = f"P(Patient.{name} = s{state}{' | ' * bool(tests)}{' AND '.join(tests)})"
            table[*parent_states, state] = values.get(key, 1 / table.shape[-1])
        network.cpt(name).fillWith(table.ravel().tolist())
    return _compute_log_likelihood(network, job)


def run_agrum_em(job: Job, clock: Clock) -> Answers | None:
    import pyagrum as gum

    gum.initRandom(job.config.seed + 1)
    job = _make_subset_job(job)
    with clock.measure_run():
        graph = _build_structure(job)
        learner = gum.BNLearner(str(job.db), graph, [""])
        learner.setNumberOfThreads(1)
        learner.useSmoothingPrior(PEER_PRIOR)
        learner.useEM(PEER_TOLERANCE, 0.0)
        network = learner.learnParameters(graph.dag(), False)
    clock.set_estimate(
        clock.seconds * PEER_SCALE_FACTOR,
        f"scaled up from {learner.EMnbrIterations()} steps on 1/{PEER_SCALE_FACTOR} of the rows",
    )
    return None if job.config.tiny else _compute_log_likelihood(network, job)


def compute_expected_on_subset(job: Job) -> Answers:
    return _get_reported_log_likelihood(_make_subset_job(job), LIKELIHOOD_TOLERANCE)


EM = Comparison(
    Side("prmdb", run_learn, partial(_get_reported_log_likelihood, relative_tolerance=1e-6)),
    Side("pyAgrum, scaled up", run_agrum_em, compute_expected_on_subset, slow=True),
    require_speedup(10),
)
WORKLOADS = [Workload(16, "em-alarm", prepare_job, (EM,), required_files=(NETWORK,), max_seeds=1)]
