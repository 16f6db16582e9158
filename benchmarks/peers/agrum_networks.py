"""pyAgrum on a BIF or UAI file."""

import gzip
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyagrum as gum  # type: ignore[import-untyped]

from benchmarks.clock import Clock
from benchmarks.peers import storage
from benchmarks.workload import Answers, Job


def compute_marginals(job: Job, clock: Clock) -> Answers | None:
    """Return the marginals of all variables, concatenated, or None if pyAgrum runs out of memory."""
    with clock.measure_run():
        if job.model.suffix == ".gz":
            engine, count = _load_bif(job.model, job.get_temp_path("network.bif"))
        else:
            engine, count = _load_uai(job.model)
        engine.setNumberOfThreads(1)
        try:
            engine.makeInference()
        except Exception as error:
            if "bad_alloc" not in str(error):
                raise
            clock.notes.append("ran out of memory, and is charged only the time until then")
            return None
        posteriors = [engine.posterior(index) for index in range(count)]
        marginals = {"marginals": np.concatenate([posterior.toarray() for posterior in posteriors])}
        storage.store_marginals(job.get_temp_path("agrum.duckdb"), marginals)
    # It reads a BIF file's numbers in single precision.
    return Answers({"marginals": np.concatenate(list(map(_sort_integer_states, posteriors)))}, error=1e-6)


def _sort_integer_states(marginal: Any) -> np.ndarray:
    """Return the probabilities of `marginal` in prmdb's order, in which integer states ascend."""
    labels, probabilities = marginal.variable(0).labels(), marginal.toarray()
    return probabilities[np.argsort(list(map(int, labels)))] if all(map(str.isdecimal, labels)) else probabilities


def _load_bif(path: Path, unzipped: Path) -> tuple[Any, int]:
    unzipped.write_bytes(gzip.decompress(path.read_bytes()))
    network = gum.loadBN(str(unzipped))
    return gum.LazyPropagation(network), network.size()


def _load_uai(path: Path) -> tuple[Any, int]:
    """Parse a UAI file. pyAgrum's reader assumes that a table's first variable varies fastest, which gives other
    marginals.
    """
    tokens = iter(path.read_text().split()[1:])

    def read_list(item_type: type) -> list[Any]:
        return list(map(item_type, islice(tokens, int(next(tokens)))))

    cardinalities = read_list(int)
    scopes = [read_list(int) for _ in range(int(next(tokens)))]
    tables = [np.array(read_list(float)) for _ in scopes]
    engine = _build_mrf_engine(cardinalities, scopes, tables)
    evidence = list(map(int, Path(f"{path}.evid").read_text().split()))
    evidence = evidence[2 - len(evidence) % 2 :]
    for variable, state in zip(evidence[::2], evidence[1::2], strict=True):
        engine.addEvidence(variable, state)
    return engine, len(cardinalities)


def _build_mrf_engine(cardinalities: list[int], scopes: list[list[int]], tables: list[np.ndarray]) -> Any:
    field = gum.MarkovRandomField()
    field.beginTopologyTransformation()
    for index, cardinality in enumerate(cardinalities):
        field.add(gum.RangeVariable(f"x{index}", "", 0, cardinality - 1))
    for scope, table in zip(scopes, tables, strict=True):
        field.addFactor([f"x{index}" for index in reversed(scope)]).fillWith((table / table.max()).tolist())
    field.endTopologyTransformation()
    return gum.ShaferShenoyMRFInference(field)
