"""The demo definitions: for each, a model, a data generator, SQL files and a short sequence of commands."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from prmdb_datasets import battalion, diagnosis, league, printers, ready, retention, university

RESULTS_FILE, FITTED_MODEL_FILE = Path("results.duckdb"), Path("fitted.yaml")


class DemoStep(NamedTuple):
    """One command of a demo, `prmdb COMMAND MODEL ARGUMENTS…`, with its caption.

    Attributes:
        arguments: A `Path` among them is relative to the demo's directory.
        report: A SQL file that summarizes the result, which the command writes to `RESULTS_FILE`.
        reads_team: Whether that file reads the variable `team`.
        uses_fitted_model: Whether the command runs on the model that `learn` wrote.
    """

    caption: str
    command: str
    arguments: tuple[str | Path, ...] = ()
    report: str | None = None
    reads_team: bool = False
    uses_fitted_model: bool = False


class Demo(NamedTuple):
    """A demo's model, data generator and commands.

    Attributes:
        generate: Writes the database, given its path and size.
        size_parameter: The name of the generator's size argument, which is the plural noun for what it counts.
        executed_steps: The commands that the demo runs. They do not modify the source tables.
        suggested_steps: The commands that it only prints.
        scenario_query: A SQL file whose result is written to a CSV file with the same stem.
    """

    model: Path
    generate: Callable[[Path, int], Path]
    size_parameter: str
    default_size: int
    executed_steps: tuple[DemoStep, ...]
    suggested_steps: tuple[DemoStep, ...]
    scenario_query: str | None = None

    def read_model(self) -> bytes:
        """Return the contents of the model file, adding `database:` to a ready-made model, which has none."""
        text = self.model.read_bytes()
        if self.model.parent != ready.TEMPLATE_DIRECTORY:
            return text
        return text.replace(b"\n\n", f"\n\ndatabase: {self.model.stem}.duckdb\n".encode(), 1)

    def list_query_files(self) -> list[Path]:
        return sorted((self.model.parent / "queries" / self.model.stem).glob("*.sql"))


_PUBLISH_STEP = DemoStep("Store every posterior as SQL views", "infer")
_HIT = "Battery[1].hit"
_HEAVY_FIRE = ("--given", "Battalion[1].under_fire = heavy")
_NO_REPORTS = ("--given", "Group[1, launchers].damage_reports = 0")
_GOOD_HIDING = ("--given", "Environment[1].hiding = good")
_DRIVE_FAILURES = tuple(f"Computer[1].drive.{failure}" for failure in ("motor.seized", "cable.loose", "scratched"))
_LEARN_STEP = DemoStep("Fit the model's numbers to the data", "learn", ("--out", FITTED_MODEL_FILE))

DEMOS = {
    "university": Demo(
        university.MODEL,
        university.generate,
        "students",
        36,
        scenario_query="help.sql",
        executed_steps=(
            DemoStep("Who teaches well, to judge by the grades?", "query", ("Professor.good_teacher",)),
            DemoStep("Who is most at risk of an average below 2.5?", "query", ("Student.at_risk", "--top", "5")),
            DemoStep(
                "Which help would lower that risk most: tutoring, a resit or another teacher?",
                "whatif",
                (Path("help.csv"), "--out", RESULTS_FILE, "--table", "help"),
                report="best_help.sql",
            ),
        ),
        suggested_steps=(
            DemoStep(
                "The likeliest honours students", "query", ("Student.honours", "--where", "year = 3", "--top", "5")
            ),
            DemoStep(
                "What an A would say about Jane",
                "query",
                ("Student[jane].smart", "Student[jane].gpa", "--given", "Registration[jane, databases].grade = A"),
            ),
            DemoStep(
                "What hard work would do for her",
                "query",
                ("Student[jane].honours", "--do", "Student[jane].hard_working = true"),
            ),
            DemoStep("Every scenario of help, in full", "whatif", (Path("help.csv"),)),
            DemoStep("All that as a web page", "report", ("--out", Path("report.html"), "--whatif", Path("help.csv"))),
            DemoStep(
                "How many will end up at risk", "simulate", ("SELECT count_if(at_risk) AS students FROM student",)
            ),
            _PUBLISH_STEP,
        ),
    ),
    "retention": Demo(
        retention.MODEL,
        retention.generate,
        "students",
        600,
        executed_steps=(),
        suggested_steps=(
            _LEARN_STEP,
            DemoStep(
                "Who is most likely to drop out, and why",
                "predict",
                ("Enrolment.dropped_out", "--top", "5", "--reasons", "2"),
                uses_fitted_model=True,
            ),
        ),
    ),
    "league": Demo(
        league.MODEL,
        league.generate,
        "teams",
        20,
        scenario_query="outcomes.sql",
        executed_steps=(
            DemoStep(
                "Who wins the title, makes the top four and goes down, with real tie-breaks?",
                "simulate",
                (Path("fates.sql"), "--out", RESULTS_FILE, "--table", "fates"),
                report="odds.sql",
            ),
            DemoStep(
                "Which of the remaining games matter most? To ask for another team, give the demo --team NAME.",
                "simulate",
                (Path("fates.sql"), "--scenarios", Path("outcomes.csv"), "--out", RESULTS_FILE, "--table", "outcomes"),
                report="key_games.sql",
                reads_team=True,
            ),
        ),
        suggested_steps=(
            DemoStep(
                "Who will win Ashmere's remaining home games",
                "query",
                ("Game.result", "--where", "home = 'Ashmere' AND home_goals IS NULL"),
            ),
            DemoStep("The three best attacks", "query", ("Team.attack", "--top", "3")),
            DemoStep(
                "The odds if Ashmere had the best attack there is",
                "simulate",
                (Path("fates.sql"), "--do", "Team[Ashmere].attack = 5"),
            ),
            DemoStep(
                "The odds and every game as a web page",
                "report",
                ("--out", Path("report.html"), "--simulate", Path("fates.sql")),
            ),
            DemoStep("One whole season, as a database", "sample", ("--out", Path("season.duckdb"))),
            DemoStep("Why this model is sampled", "explain", ("Team.attack", "--plan")),
            _PUBLISH_STEP,
        ),
    ),
    "printers": Demo(
        printers.MODEL,
        printers.generate,
        "rooms",
        50,
        executed_steps=(
            DemoStep(
                "Is the power on, and can computer 1 print?",
                "query",
                ("Power[1].live", "Computer[1].has_printer", "Computer[1].can_print"),
            ),
        ),
        suggested_steps=(
            DemoStep("The computers likeliest to be at fault", "query", ("NOT Computer.ok", "--top", "5")),
            DemoStep("How many printers work in room 1", "query", ("count_if(Room[1].printer.ok)",)),
            DemoStep("What one query needs, and what it leaves out", "explain", ("Printer[1].ok", "--plan")),
            DemoStep("Make SQL views that follow every change to the tables", "infer", ("--live",)),
        ),
    ),
    "battalion": Demo(
        battalion.MODEL,
        battalion.generate,
        "battalions",
        2,
        executed_steps=(
            DemoStep("Has battery 1 been hit?", "query", (_HIT,)),
            DemoStep("Its battalion is under heavy fire.", "query", (_HIT, *_HEAVY_FIRE)),
            DemoStep("But none of its launchers is reported damaged.", "query", (_HIT, *_HEAVY_FIRE, *_NO_REPORTS)),
            DemoStep(
                "But then, the ground hides them well.", "query", (_HIT, *_HEAVY_FIRE, *_NO_REPORTS, *_GOOD_HIDING)
            ),
        ),
        suggested_steps=(
            DemoStep("What the battalion will do next", "query", ("Battalion[1].next_mission", *_HEAVY_FIRE)),
            DemoStep(
                "How many launchers there are, if two are reported damaged",
                "query",
                ("Group[1, launchers].size", "--given", "Group[1, launchers].damage_reports = 2"),
            ),
            DemoStep("What the reports say about the weather", "query", ("Environment[1].weather.foggy",)),
            _PUBLISH_STEP,
        ),
    ),
    "diagnosis": Demo(
        diagnosis.MODEL,
        diagnosis.generate,
        "computers",
        20,
        executed_steps=(
            DemoStep(
                "Computer 1 starts and prints, but cannot read. What is wrong in its drive?", "query", _DRIVE_FAILURES
            ),
            DemoStep(
                "Its fan turns out to have stalled.", "query", (*_DRIVE_FAILURES, "--given", "Computer[1].fan.stalled")
            ),
        ),
        suggested_steps=(
            DemoStep("The most probable state of every part of every computer", "map", ()),
            DemoStep("Why computer 1's motor is suspected, and what to inspect next", "explain", _DRIVE_FAILURES[:1]),
            DemoStep("The drives likeliest to have failed", "query", ("NOT Computer.drive.works", "--top", "3")),
            DemoStep(
                "A computer that is in no table, if it runs hot",
                "query",
                ("pc.drive.works", "--new", "pc=Computer", "--do", "pc.hot = true"),
            ),
            DemoStep(
                "A hard drive as one table, without its parts", "iconize", ("HardDrive", "--out", Path("icon.yaml"))
            ),
            _PUBLISH_STEP,
        ),
    ),
    "seasons": Demo(
        ready.TEMPLATE_DIRECTORY / "league.yaml",
        ready.generate_results,
        "teams",
        12,
        executed_steps=(
            _LEARN_STEP,
            DemoStep("Who is strongest now?", "query", ("Team.strength", "--top", "5"), uses_fitted_model=True),
            DemoStep(
                "Who will win the games still to come?",
                "query",
                ("Game.result", "--where", "home_goals IS NULL", "--with", "date", "--with", "home", "--with", "away"),
                uses_fitted_model=True,
            ),
        ),
        suggested_steps=(
            DemoStep(
                "How well it would have forecast the last two seasons",
                "backtest",
                ("--target", "Game.result", "--by", "year(date)", "--from", "2024"),
            ),
            DemoStep(
                "The best attacks now",
                "query",
                ("Form.attack", "--where", "period = DATE '2025-07-01'", "--top", "3"),
                uses_fitted_model=True,
            ),
        ),
    ),
    "ratings": Demo(
        ready.TEMPLATE_DIRECTORY / "ratings.yaml",
        ready.generate_ratings,
        "raters",
        200,
        executed_steps=(
            _LEARN_STEP,
            DemoStep(
                "Which items are best, whoever happened to rate them?",
                "query",
                ("Item.quality", "--top", "5"),
                uses_fitted_model=True,
            ),
        ),
        suggested_steps=(
            DemoStep("How well it forecasts ratings that it has not seen", "backtest", ("--target", "Rating.rating")),
            DemoStep("The harshest raters", "query", ("Rater.leniency < -0.5", "--top", "5"), uses_fitted_model=True),
        ),
    ),
    "items": Demo(
        ready.TEMPLATE_DIRECTORY / "items.yaml",
        ready.generate_answers,
        "students",
        200,
        executed_steps=(
            _LEARN_STEP,
            DemoStep(
                "Who is most able, whichever questions they met?",
                "query",
                ("Student.ability", "--top", "5"),
                uses_fitted_model=True,
            ),
        ),
        suggested_steps=(
            DemoStep("How well it forecasts answers that it has not seen", "backtest", ("--target", "Answer.correct")),
            DemoStep("The hardest questions", "query", ("Question.difficulty", "--top", "5"), uses_fitted_model=True),
        ),
    ),
}
