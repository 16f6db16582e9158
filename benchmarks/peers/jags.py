"""The league and InstEval models in JAGS, with one chain that samples only the strengths, leniencies and qualities."""

import shutil
import subprocess
import time
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.clock import Clock
from benchmarks.peers import football
from benchmarks.workload import Answers, Job

TOLERANCE = 0.01
INDEPENDENT_DRAWS = round((1.96 * 0.5 / TOLERANCE) ** 2)

LEAGUE = """model {
  for (i in 1:A) { a[i] ~ dcat(prior_a) }
  for (n in 1:N) { y[n] ~ dcat(t[a[u[n]], a[v[n]], ]) }
}"""
INSTEVAL = """model {
  for (i in 1:A) { a[i] ~ dcat(prior_a) }
  for (j in 1:B) { b[j] ~ dcat(prior_b) }
  for (i in 1:A) { leniency[i] <- 0.3 * (a[i] - 3) }
  for (j in 1:B) { quality[j] <- 0.45 * (b[j] - 4) }
  for (n in 1:N) { y[n] ~ dordered.logit(leniency[u[n]] + quality[v[n]] - 0.1 * k[n], cuts) }
}"""


class JagsChain(NamedTuple):
    """The one-hot samples of each attribute, as an array of rows × sweeps × states."""

    draws: dict[str, np.ndarray]

    def estimate_marginals(self, batch_count: int) -> Answers:
        """Return the marginals. The error is the half-width of the widest 95% interval, estimated by batch means."""
        means = [
            samples.reshape(len(samples), batch_count, -1, samples.shape[2]).mean(2) for samples in self.draws.values()
        ]
        max_error = 1.96 * max(batch_means.std(1, ddof=1).max() for batch_means in means) / np.sqrt(batch_count)
        return Answers({name: samples.mean(1) for name, samples in self.draws.items()}, float(max_error))


def sample_league(job: Job, clock: Clock) -> Answers:
    """Find the number of sweeps that reaches the tolerance with an untimed pilot run, then time that many."""
    pilot_sweeps, batch_count = (1_000, 20) if job.config.tiny else (20_000, 200)
    monitored = {"a": "Team.strength"}
    pilot = _run_chain(job, _write_league(job), monitored, pilot_sweeps).estimate_marginals(batch_count)
    sweep_count = (
        pilot_sweeps
        if job.config.tiny
        else batch_count * round(_estimate_required_sweeps(pilot_sweeps, pilot.error) / batch_count)
    )
    with clock.measure_run():
        answers = _run_chain(job, _write_league(job), monitored, sweep_count).estimate_marginals(batch_count)
    clock.notes.append(f"ran {sweep_count:,} sweeps, to ±{answers.error:.2g}")
    return answers


def sample_insteval(job: Job, clock: Clock) -> Answers:
    """Time the setup and 200 sweeps, and extrapolate to the number of sweeps that would reach the tolerance."""
    sweep_count = 200
    start = time.perf_counter()
    data = _write_insteval(job)
    write_end_time = time.perf_counter()
    _run_script(job, "")
    compile_end_time = time.perf_counter()
    answers = _run_chain(job, data, {"a": "Student.leniency", "b": "Lecturer.quality"}, sweep_count).estimate_marginals(
        batch_count=20
    )
    setup = compile_end_time - start
    per_sweep = (time.perf_counter() - compile_end_time - (compile_end_time - write_end_time)) / (
        sweep_count + _get_warmup_sweeps(sweep_count)
    )
    required_sweeps = round(_estimate_required_sweeps(sweep_count, answers.error))
    clock.set_estimate(
        setup + required_sweeps * per_sweep,
        f"scaled up from {sweep_count} sweeps of {per_sweep * 1000:.3g} ms to {required_sweeps:,}; so short "
        f"a run overstates the "
        f"widest interval, and with independent draws the time would be {setup + INDEPENDENT_DRAWS * per_sweep:,.0f} s",
    )
    return answers


def _estimate_required_sweeps(sweep_count: int, error: float) -> float:
    return sweep_count * (error / TOLERANCE) ** 2


def _get_warmup_sweeps(sweep_count: int) -> int:
    return min(sweep_count // 10, 200)


def _write_league(job: Job) -> dict[str, Any]:
    games = football.read_games(job.db)
    played = games[games.outcome.notna()]
    data = {
        "A": games.home.nunique(),
        "N": len(played),
        "u": played.host + 1,
        "v": played.guest + 1,
        "y": played.outcome + 1,
        "prior_a": football.STRENGTH_WEIGHTS,
        "t": football.RESULT_TABLE,
    }
    return _write_inputs(job, LEAGUE, data)


def _write_insteval(job: Job) -> dict[str, Any]:
    ratings = pd.read_csv(job.db)
    students, lecturers = (pd.factorize(ratings[column], sort=True)[0] + 1 for column in "sd")
    data = {
        "A": students.max(),
        "B": lecturers.max(),
        "N": len(ratings),
        "u": students,
        "v": lecturers,
        "k": ratings.service,
        "y": ratings.y,
        "prior_a": np.exp(-(np.arange(-2, 3) ** 2) / 4),
        "prior_b": np.exp(-(np.arange(-3, 4) ** 2) / 6),
        "cuts": [-2, -0.85, 0.25, 1.45],
    }
    return _write_inputs(job, INSTEVAL, data)


def _write_inputs(job: Job, model: str, data: dict[str, Any]) -> dict[str, Any]:
    job.get_temp_path("model.bug").write_text(model)
    job.get_temp_path("data.R").write_text(
        "\n".join(f'"{name}" <- {_format_r_value(value)}' for name, value in data.items())
    )
    job.get_temp_path("seed.R").write_text(
        f'".RNG.name" <- "base::Mersenne-Twister"\n".RNG.seed" <- {job.config.seed + 1}\n'
    )
    return data


def _format_r_value(value: Any) -> str:
    array = np.asarray(value, float)
    cells = f"c({','.join(map(repr, array.ravel(order='F').tolist()))})"
    return f"structure({cells}, .Dim=c({','.join(map(str, array.shape))}))" if array.ndim > 1 else cells


def _run_chain(job: Job, data: dict[str, Any], monitored: dict[str, str], sweep_count: int) -> JagsChain:
    """Run JAGS and read its samples. `monitored` maps each JAGS node to its attribute."""
    monitors = "".join(f"monitor {node}\n" for node in monitored)
    _run_script(job, f"update {_get_warmup_sweeps(sweep_count)}\n{monitors}update {sweep_count}\ncoda *\n")
    states = (
        pd.read_csv(job.get_temp_path("CODAchain1.txt"), sep=r"\s+", header=None)[1].to_numpy().reshape(-1, sweep_count)
    )
    nodes = pd.read_csv(job.get_temp_path("CODAindex.txt"), sep="[", header=None)[0].to_numpy()
    return JagsChain(
        {
            attribute: states[nodes == node][..., None] == 1 + np.arange(len(data[f"prior_{node}"]))
            for node, attribute in monitored.items()
        }
    )


def _run_script(job: Job, commands: str) -> None:
    if not shutil.which("jags"):
        raise RuntimeError("jags is not on the PATH; install it (on Debian, `apt install jags`) or pass --ours-only")
    script = job.get_temp_path("run.cmd")
    script.write_text(
        f"load glm\nmodel in model.bug\ndata in data.R\ncompile\nparameters in seed.R\ninitialize\n{commands}"
    )
    subprocess.run(["jags", script.name], cwd=script.parent, check=True, stdout=subprocess.DEVNULL)
