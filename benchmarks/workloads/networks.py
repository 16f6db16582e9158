"""networks: all marginals of each BIF and UAI file that takes pyAgrum over 0.1 s.

Each side goes from the file to marginals stored in a DuckDB file. prmdb imports the file, opens the model and queries
every variable. pyAgrum runs lazy propagation on a BIF file and Shafer-Shenoy on a UAI one, which was faster on each
than lazy propagation over observed children. The answers must match the competition's solutions, or for BIF each other.

A file has a target only if pyAgrum takes over 0.1 s on it in the same run. pyAgrum cannot read child.bif, and
linkage_14 needs a table of 2^34 entries, so neither is run.
"""

import re
from functools import partial
from pathlib import Path

import numpy as np

import prmdb
from benchmarks.clock import Clock
from benchmarks.oracles.solutions import read_solution
from benchmarks.peers import agrum_networks
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload, require_speedup

BIF_NETWORKS = ("alarm", "andes", "hailfinder", "hepar2", "insurance", "munin1", "pigs", "win95pts")
UAI_NETWORKS = (
    "Alchemy_11",
    "DBN_11",
    "Grids_11",
    "Grids_12",
    "Pedigree_12",
    "Pedigree_13",
    "Promedus_11",
    "Promedus_24",
    "Promedus_30",
    "relational_2",
    "relational_3",
)
SINGLE_SEED_NETWORKS = ("munin1", "Grids_11", "Promedus_11", "relational_2")
TARGET = require_speedup(1)._replace(min_geometric_mean=4, min_peer_seconds=0.1)


def get_network_path(name: str) -> str:
    if name in (*BIF_NETWORKS, "asia"):
        return f"data/bif/{name}.bif.gz"
    return f"data/uai/{'relational/' * name.startswith('relational')}{name}.uai"


def prepare_job(config: JobConfig, name: str) -> Job:
    file = config.data_directory / get_network_path(
        ("asia" if name in BIF_NETWORKS else "Promedus_24") if config.tiny else name
    )
    return Job(config, file, file)


def query_marginals(job: Job, clock: Clock, as_rows: bool) -> Answers:
    directory = job.get_temp_path("rows" if as_rows else "attributes")
    with clock.measure_run():
        model = prmdb.import_model(job.model, directory, as_rows=as_rows)
        result = model.query(
            _list_targets(directory / "model.yaml", as_rows), method="exact", out=directory / "answers.duckdb"
        )
    if as_rows:
        result = result.sort_values(
            "variable", key=lambda names: names.str.extract(r"\[(\d+)")[0].map(int), kind="stable"
        )
    return Answers({"marginals": result.probability.to_numpy()})


def _list_targets(model: Path, as_rows: bool) -> list[str]:
    """Return a query target per variable of `model`. Only a variable's name is alone on a line at the matched
    indentation.
    """
    pattern, query = (r"^  (Variable_\d+):$", "{}.x") if as_rows else (r"^      (\w+):$", "Net.{}")
    return list(map(query.format, re.findall(pattern, model.read_text(), re.MULTILINE)))


def read_expected(job: Job) -> Answers | None:
    return (
        Answers({"marginals": np.concatenate(read_solution(job.model))}, 4e-7) if job.model.suffix == ".uai" else None
    )


def make_workload(name: str) -> Workload:
    peer = Side("pyAgrum", agrum_networks.compute_marginals, read_expected, slow=True)
    sides = [Side("prmdb", partial(query_marginals, as_rows=False), read_expected)]
    if name == "relational_2":
        sides.append(Side("prmdb, as rows", partial(query_marginals, as_rows=True), read_expected))
    comparisons = tuple(Comparison(side, peer, TARGET) for side in sides)
    prepare, max_seeds = partial(prepare_job, name=name), 1 if name in SINGLE_SEED_NETWORKS else None
    return Workload(19, "networks", prepare, comparisons, name, (get_network_path(name),), max_seeds)


WORKLOADS = [make_workload(name) for name in BIF_NETWORKS + UAI_NETWORKS]
