"""Size limits for importing and exporting files."""

from prmdb.errors import RefusedError

MAX_NETWORK_BYTES = 50_000_000
MAX_O3PRM_BYTES = 2_000_000
MAX_O3PRM_FILES = 500
MAX_DECLARATIONS = 2_000
MAX_VARIABLES = 100_000
MAX_PARENTS = 24
MAX_CELLS = 10_000_000
MAX_INSTANCES = 1_000_000
MAX_LINKS = 5_000_000
# Applies to inheritance, to slot chains, and to the nesting of operators in a formula.
MAX_DEPTH = 16
# Limits for export and for `--as-rows` import, where a variable is a row and costs far less than an attribute.
MAX_GROUND_BYTES = 500_000_000
MAX_GROUND_VARIABLES = 2_000_000
MAX_GROUND_CELLS = 60_000_000

SIZE_LIMIT_FIX = "split the model, or simplify it"


def check_limit(limit: int, count: int, unit: str, location: str, fix: str = SIZE_LIMIT_FIX) -> None:
    """Raise RefusedError at `location` if `count` exceeds `limit`. `unit` names what is counted, in the plural."""
    if count > limit:
        raise RefusedError(location, f"more than {limit:,} {unit}, which is the limit", fix)
