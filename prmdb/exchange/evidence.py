"""Reader and writer for UAI evidence files: a count, then a variable index and a state index per observation."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from prmdb.arrays import concat_ints
from prmdb.errors import ModelError
from prmdb.exchange import limits
from prmdb.exchange.network import FlatNetwork
from prmdb.exchange.text import read_text
from prmdb.exchange.tokenizer import NumericTokenStream, count_leading_true
from prmdb.source.text_files import strip_gzip_suffix


def get_evidence_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.evid")


def load_evidence(network: FlatNetwork, path: Path) -> FlatNetwork:
    """Return `network` with the observations of the first evidence file next to `path`, if there is one.

    The file is NAME.uai.evid or NAME.evid, optionally gzipped.
    """
    candidates = (
        get_evidence_path(path),
        get_evidence_path(strip_gzip_suffix(path)),
        strip_gzip_suffix(path).with_suffix(".evid"),
    )
    for evidence_path in (
        candidate.with_name(candidate.name + suffix) for candidate in candidates for suffix in ("", ".gz")
    ):
        if evidence_path.exists():
            evidence = _read_evidence(evidence_path, network)
            note = f"Read {len(evidence.keys() - network.evidence.keys()):,} observations from {evidence_path.name}."
            return network._replace(evidence=evidence, notes=(*network.notes, note))
    return network


def _read_evidence(path: Path, network: FlatNetwork) -> dict[int, int]:
    """Return the evidence of `network` merged with that of the file at `path`.

    The older format, recognized by an even token count, starts with the number of evidence sets.
    """
    tokens, evidence = NumericTokenStream(read_text(path, limits.MAX_NETWORK_BYTES), path.name), dict(network.evidence)
    if not len(tokens.values):
        return evidence
    if len(tokens.values) % 2 == 0:
        tokens.read_integer("the number of evidence sets", 1, 1)
    count = tokens.read_integer("the number of observed variables")
    # The valid observations of distinct variables are read at once, and the rest one at a time.
    indices = tokens.position + 2 * np.arange(min(count, len(tokens.values)))
    variables, is_variable = tokens.match_integers(indices, 0, len(network.names) - 1)
    observed_states, is_state = tokens.match_integers(indices + 1, 0, network.compute_cardinalities()[variables] - 1)
    is_new = (np.bincount(concat_ints(variables, list(evidence))) == 1)[variables]
    batch_size = count_leading_true(is_variable & is_state & is_new)
    evidence.update(zip(variables[:batch_size].tolist(), observed_states[:batch_size].tolist(), strict=True))
    tokens.position += 2 * batch_size
    for _ in range(count - batch_size):
        variable_index = tokens.read_integer("a variable's number", 0, len(network.names) - 1)
        name, states = network.names[variable_index], network.states[variable_index]
        state_index = tokens.read_integer(f"the state of {name}", 0, len(states) - 1)
        if evidence.setdefault(variable_index, state_index) != state_index:
            raise ModelError(tokens.get_location(), f"{name} is observed in two states", "keep one observation")
    tokens.check_exhausted()
    return evidence


def format_evidence(evidence: Mapping[int, int]) -> str:
    return " ".join([str(len(evidence)), *map("{} {}".format, evidence, evidence.values(), strict=True)]) + "\n"
