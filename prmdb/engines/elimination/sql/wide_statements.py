"""The statements of a step whose tables have a row for each bucket and a column for each cell.

The cells of a bucket are numbered in row-major order, with the eliminated variable as the first axis. The arguments
that are strings are FROM items, with these columns:

- `factors(bucket, c0, c1, …)`: a row for each factor, with its log value in each cell of its bucket.
- `messages(bucket, message)`: the log messages of earlier steps, as lists.
- `routes(bucket, source, i0, i1, …)`: the positions at which `bucket` reads the list of the bucket `source`.
- `buckets`: the result of the step's forward statement.
- `representatives(bucket, representative)`: the equal bucket in `buckets` that stands for each bucket, if not itself.
- `joints(bucket, joint)`: the posterior of the cells of later steps' buckets, as lists.
- `message_joints(bucket, cell, probability)`: the posterior of the messages that went to steps without columns.
"""

from collections.abc import Sequence

# It replaces a logarithm of -inf that is subtracted, because -inf - -inf is NaN.
MIN_LOG = float(_MIN_LOG_TEXT := "-1e300")


def _format_columns(pattern: str, count: int) -> str:
    """Repeat `pattern` with each index below `count` in place of `#`."""
    return ", ".join(pattern.replace("#", str(index)) for index in range(count))


def _format_sum(terms: Sequence[str]) -> str:
    """Format a sum whose tree is shallow, because DuckDB limits the depth of an expression."""
    if len(terms) <= 8:
        return " + ".join(terms)
    return f"({_format_sum(terms[: len(terms) // 2])}) + ({_format_sum(terms[len(terms) // 2 :])})"


def _format_routed_cells(routes: str, source: str, list_name: str, cell_count: int) -> str:
    cells = _format_columns(f"list_extract({list_name}, i#) AS c#", cell_count)
    return f"SELECT r.bucket, {cells} FROM {routes} AS r JOIN {source} AS s ON r.source = s.bucket"


def format_forward_statement(
    state_count: int, message_size: int, factors: str = "", routes: str = "", messages: str = ""
) -> str:
    """Format the statement that multiplies each bucket's inputs, and sums out its variable of `state_count` states.

    In the result, `w` is the product relative to its maximum over the variable, `mass` is the sum of `w` over the
    variable, and `message` is the log of the product's sum, less the largest log product `scale`.
    """
    cell_count, message_cells = state_count * message_size, range(message_size)
    inputs = factors
    if routes:
        factor_rows = f"SELECT * FROM {factors} UNION ALL " if factors else ""
        inputs = f"({factor_rows}{_format_routed_cells(routes, messages, 'message', cell_count)}) AS inputs"
    summed_cells = [range(index, cell_count, message_size) for index in message_cells]
    peaks = ", ".join(
        f"greatest({', '.join(f'c{cell}' for cell in cells)}, {_MIN_LOG_TEXT}) AS peak{index}"
        for index, cells in enumerate(summed_cells)
    )
    weights = ", ".join(f"exp(c{cell} - peak{cell % message_size}) AS w{cell}" for cell in range(cell_count))
    masses = ", ".join(
        f"{_format_sum([f'w{cell}' for cell in cells])} AS mass{index}" for index, cells in enumerate(summed_cells)
    )
    peak_columns = _format_columns("peak#", message_size)
    return f"""\
SELECT bucket, {_format_columns("w#", cell_count)}, {_format_columns("mass#", message_size)}, scale,
  [{_format_columns("peak# - scale + ln(mass#)", message_size)}] AS message
FROM (SELECT *, {masses}
FROM (SELECT bucket, {peak_columns}, greatest({peak_columns}) AS scale, {weights}
FROM (SELECT *, {peaks}
FROM (SELECT bucket, {_format_columns("sum(c#) AS c#", cell_count)}
FROM {inputs} GROUP BY bucket) AS products) AS peaks) AS weights) AS masses"""


def format_backward_statement(
    state_count: int,
    message_size: int,
    keeps_joint: bool,
    buckets: str,
    representatives: str = "",
    routes: str = "",
    joints: str = "",
    message_joints: str = "",
) -> str:
    """Format the statement that multiplies P(variable | neighbors) by the posterior of the neighbors in each bucket.

    The result has the posterior of the variable's states in `p`, and with `keeps_joint` that of the cells in `joint`. A
    bucket without neighbors needs neither `joints` nor `message_joints`.
    """
    cell_count = state_count * message_size
    branches = [_format_routed_cells(routes, joints, "joint", message_size)] if routes else []
    if message_joints:
        pivoted = _format_columns("CASE WHEN cell = # THEN probability ELSE 0e0 END AS c#", message_size)
        branches.append(f"SELECT bucket, {pivoted} FROM {message_joints} AS m")
    source, neighbor_joint = f"{buckets} AS b", "1e0"
    if representatives:
        source = f"{representatives} AS b JOIN {buckets} AS e ON b.representative = e.bucket"
    if branches:
        sums = _format_columns("sum(c#) AS c#", message_size)
        neighbors = f"SELECT bucket, {sums} FROM ({' UNION ALL '.join(branches)}) AS parts GROUP BY bucket"
        source, neighbor_joint = f"{source} JOIN ({neighbors}) AS n ON b.bucket = n.bucket", "c#"
    ratios = _format_columns(f"{neighbor_joint} / greatest(mass#, 1e0) AS ratio#", message_size)
    cells = ", ".join(f"w{cell} * ratio{cell % message_size} AS j{cell}" for cell in range(cell_count))
    marginals = ", ".join(
        f"{_format_sum([f'j{state * message_size + index}' for index in range(message_size)])} AS p{state}"
        for state in range(state_count)
    )
    joint = f", [{_format_columns('j#', cell_count)}] AS joint" if keeps_joint else ""
    return f"""\
SELECT bucket, {marginals}{joint}
FROM (SELECT bucket, {cells}
FROM (SELECT b.bucket, {_format_columns("w#", cell_count)}, {ratios} FROM {source}) AS ratios) AS cells"""


def format_count_statement(cell_count: int, patterns: str, joints: str) -> str:
    """Format the sums of `joints` over the buckets that `patterns(pattern, source)` lists for each pattern."""
    sums = ", ".join(f"sum(list_extract(joint, {cell + 1})) AS c{cell}" for cell in range(cell_count))
    return f"SELECT pattern, {sums} FROM {patterns} AS p JOIN {joints} AS j ON source = bucket GROUP BY pattern"
