"""Unobserved reals that have a distribution in some worlds, and a fixed value or NULL in the others.

An attribute of an uncertain subclass is one. It has no density, so it is split into a variable that always has a
distribution, and a computed one that reads it only in the worlds in which the attribute does.
"""

import numpy as np

from prmdb.density.expressions import NULL, ONE, ZERO, apply_operator, make_predictor
from prmdb.density.families import NUMERIC_FAMILIES
from prmdb.ground.continuous.conditionals import Conditional, Rule, fold_conditional, select_rules
from prmdb.ground.continuous.conditioning import ConditionedNetwork
from prmdb.ground.continuous.network import CONSTANT, Block, Case


def split_fixed_cases(conditioned: ConditionedNetwork) -> ConditionedNetwork:
    """Return an equivalent network in which no unobserved real has both a fixed case and a distribution."""
    network, components = conditioned.network, []
    blocks, variable_count = dict(network.blocks), len(network.observed) - 1
    new_variables = []
    for component in conditioned.components:
        rules: list[Rule] = []
        for rule in component:
            if not _has_fixed_case(rule):
                rules.append(rule)
                continue
            rules += select_rules([rule], ~conditioned.is_unknown)
            for hidden in select_rules([rule], conditioned.is_unknown):
                assert isinstance(hidden, Conditional)
                # The copy keeps the name, for messages. No template of the compiler has a negative id.
                block = rule.block._replace(
                    template=rule.block.template.replace(id=-variable_count), offset=variable_count
                )
                blocks[block.template], variable_count = block, variable_count + block.row_count
                random_rule, computed_rule = _split_rule(hidden, block)
                rules += [*fold_conditional(random_rule, {}), *fold_conditional(computed_rule, {})]
                new_variables.append(random_rule.variables)
        components.append(rules)
    added_count = variable_count + 1 - len(network.observed)
    observed, values = (
        np.insert(numbers, -1, np.full(added_count, np.nan)) for numbers in (network.observed, conditioned.values)
    )
    is_present, is_unknown, may_be_null = (
        np.insert(mask, -1, np.zeros(added_count, bool))
        for mask in (network.is_present, conditioned.is_unknown, conditioned.may_be_null)
    )
    for variables in new_variables:
        is_present[variables] = is_unknown[variables] = True
    network = network._replace(blocks=blocks, observed=observed, is_present=is_present)
    return ConditionedNetwork(network, values, is_unknown, may_be_null, tuple(components))


def _has_fixed_case(rule: Rule) -> bool:
    if not (isinstance(rule, Conditional) and rule.is_random and rule.block.template.is_real):
        return False
    return any(case.family == CONSTANT for case in rule.cases)


def _split_rule(rule: Conditional, block: Block) -> tuple[Conditional, Conditional]:
    """Return the rule of the variables of `block` that stand behind those of `rule`, and the rule that reads them."""
    variables = rule.variables - rule.block.offset + block.offset
    supports = {NUMERIC_FAMILIES[case.family].support for case in rule.cases if case.family != CONSTANT}
    # Nothing reads the variable in a fixed case, so any distribution with the same support serves there.
    family, value = "lognormal" if supports == {"positive"} else "normal", NULL
    for case in reversed(rule.cases):
        branch = case.arguments[0] if case.family == CONSTANT else make_predictor(len(rule.parents))
        value = apply_operator("where", case.condition, branch, value)
    cases = tuple(Case(case.condition, family, (ZERO, ONE)) if case.family == CONSTANT else case for case in rule.cases)
    return (
        rule._replace(block=block, variables=variables, cases=cases),
        rule._replace(cases=(Case(ONE, CONSTANT, (value,)),), parents=(*rule.parents, variables)),
    )
