"""Every workload, in the order of the report. Each module's docstring states its method."""

from benchmarks.workloads import (
    advisors,
    battalion,
    coins,
    explain,
    grades,
    learning,
    live_row,
    networks,
    pedigree,
    printers,
    propagation,
    sampled,
    servers,
    simulate,
    spark,
    startup,
    whatif_league,
    whatif_printers,
)

MODULES = (
    pedigree,
    sampled,
    grades,
    startup,
    printers,
    propagation,
    coins,
    explain,
    live_row,
    whatif_printers,
    whatif_league,
    simulate,
    servers,
    battalion,
    advisors,
    networks,
    learning,
    spark,
)
WORKLOADS = [workload for module in MODULES for workload in module.WORKLOADS]
