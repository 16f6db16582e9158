"""Batches of random scenarios, evaluated by prmdb and independently by enumeration."""

import re
from collections import defaultdict

import pandas as pd

from oracle.enumeration import EnumerationOracle
from oracle.expressions import AttributeRead
from scenarios.random_scenarios import RandomScenario

COLUMNS = ["scenario", "action", "class", "key", "attribute", "value"]


class ScenarioBatch:
    """Random scenarios for one case. Those that invalidate the data are kept in `invalid_scenarios`."""

    def __init__(self, generator, targets, edits, move_sets, count):
        self.targets, self.edits = targets, edits
        self.baseline = EnumerationOracle(generator.case, edits)
        self.scenarios, self.invalid_scenarios, rng = {}, [], generator.rng
        named = self._find_named_instances()
        for _ in range(20 * count):
            scenario = RandomScenario(
                generator, edits, targets, rng.choices(rng.choice(move_sets), k=rng.choice([1, 1, 2, 4]))
            )
            if not scenario.lines or not scenario.has_instances(named):
                continue
            if scenario.error:
                self.invalid_scenarios.append(scenario)
            elif scenario.network.count_worlds() <= 3 * generator.features.most_worlds:
                self.scenarios[f"s{len(self.scenarios)}"] = scenario
            if len(self.scenarios) == count:
                break

    def _find_named_instances(self):
        texts = [
            *map(str, self.targets),
            *(text for edit_texts in self.edits.to_keywords().values() for text in edit_texts),
        ]
        members = self.baseline.network.instances.members
        named = set(re.findall(r"\w+\[.*?\]", " ".join(texts)))
        return [
            (name, key) for name in members for key in members[name] if str(AttributeRead.of(name, key, None)) in named
        ]

    def run_whatif(self, trial, scenarios, **options):
        frame = pd.DataFrame(
            [(name, *line) for name, scenario in scenarios.items() for line in scenario.lines], columns=COLUMNS
        )
        frame.to_csv(path := trial.directory / "scenarios.csv", index=False)
        return trial.whatif(str(path), self.targets, self.edits, **options)

    def iter_comparisons(self, trial, **options):
        """Validate the result's structure and yield each row with its exact baseline and probability."""
        rows_by_scenario = defaultdict(lambda: defaultdict(dict))
        for row in self.run_whatif(trial, self.scenarios, **options):
            assert row.state not in rows_by_scenario[row.scenario][row.variable], f"{row} is there twice"
            rows_by_scenario[row.scenario][row.variable][row.state] = row
        assert list(rows_by_scenario) == [name for name in self.scenarios if name in rows_by_scenario]
        for name, scenario in self.scenarios.items():
            methods = [row.method for states in rows_by_scenario[name].values() for row in states.values()]
            if (expected := scenario.compute_expected()) is None:
                assert methods == ["impossible"], f"{name} is impossible: {scenario.lines}"
                continue
            assert rows_by_scenario[name].keys() == expected.keys(), f"{name} has the wrong variables: {scenario.lines}"
            baselines = self._compute_baselines([*self.targets, *scenario.asked])
            for variable, states in expected.items():
                rows = rows_by_scenario[name][variable]
                unlisted = [state for state in states if state not in rows]
                is_rare = methods[0] == "sampled" and all(
                    0 < states[state] < options["tolerance"] for state in unlisted
                )
                assert not unlisted or is_rare, f"{name} leaves out {variable} = {unlisted}: {scenario.lines}"
                for state, row in rows.items():
                    baseline = baselines[variable].get(state, 0) if variable in baselines else float("nan")
                    yield row, baseline, states.get(state, 0)

    def _compute_baselines(self, targets):
        members = self.baseline.network.instances.members
        keyed = (target for target in targets if target not in self.targets)
        return self.baseline.query(
            [*self.targets, *(target for target in keyed if target.path.key in members[target.path.start])]
        )
