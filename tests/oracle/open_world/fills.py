"""Fills, which define a reference's target when the row stores no key.

`to_document()` returns the YAML form. `resolve_targets(scope, link, reference)` returns a list of at most one filler in
the scope's world. `get_probability(scope, row)` returns the probability, in that world, that the filler is `row`.
"""

from dataclasses import dataclass

from oracle.expressions import AttributeRead, Constant, Path


@dataclass(frozen=True)
class NoneFill:
    def to_document(self):
        return "none"

    def resolve_targets(self, scope, link, reference):
        return []

    def get_probability(self, scope, row):
        return 0.0


@dataclass(frozen=True)
class GenericFill:
    kind: str | None = None

    def to_document(self):
        return f"generic {self.kind}" if self.kind else "generic"

    def resolve_targets(self, scope, link, reference):
        return [scope.instances.get_generic_instance(scope.owner, link, reference, self.kind)]

    def get_probability(self, scope, row):
        return 0.0


@dataclass(frozen=True)
class PathFill:
    path: Path

    def to_document(self):
        return str(AttributeRead(None, self.path))

    def resolve_targets(self, scope, link, reference):
        return scope.resolve_targets(self.path)

    def get_probability(self, scope, row):
        return float(scope.resolve_targets(self.path) == [row])


@dataclass(frozen=True)
class AmongFill:
    over: Path
    weight: object = None
    distinct: bool = False

    def to_document(self):
        document = {"among": str(AttributeRead(None, self.over)), "weight": self.weight and str(self.weight)}
        return {key: value for key, value in (document | {"distinct": self.distinct}).items() if value}

    def resolve_targets(self, scope, link, reference):
        chosen = scope.world[scope.owner, (link, self)]
        return [chosen] if chosen else []

    def compute_weights(self, scope):
        weight = self.weight or Constant(1)
        return {
            candidate: scope.with_candidate(candidate).value(weight) for candidate in scope.resolve_targets(self.over)
        }

    def get_probability(self, scope, row):
        weights = self.compute_weights(scope)
        return float(weights[row] / sum(weights.values())) if weights.get(row) else 0.0


@dataclass(frozen=True)
class ConditionalFill:
    """A sequence of (condition, fill) pairs, with None for `else`."""

    cases: tuple

    def to_document(self):
        return [{str(condition or "else"): fill.to_document()} for condition, fill in self.cases]

    def _select_fill(self, scope):
        return next(fill for condition, fill in self.cases if not condition or scope.value(condition))

    def get_probability(self, scope, row):
        return self._select_fill(scope).get_probability(scope, row)

    def resolve_targets(self, scope, link, reference):
        return self._select_fill(scope).resolve_targets(scope, link, reference)
