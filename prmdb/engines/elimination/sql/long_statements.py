"""The statements of a step whose tables have a row for each cell: a convolution, or a bucket too wide for columns.

A cell whose probability is exactly 0 has no row. An address is an index into the value array of `EliminationPlan`.
The arguments that are strings are FROM items, with these columns:

- `buckets(bucket, input_count)`, and for a substitution the `start` and the strides `s1, s2, …` of its lookup table.
- `routes(bucket, start, s0, s1, …)`: a row for each input, with its address and its stride along each axis.
- `cells(address, value)`: the log values of the factor tables and of the messages that the step reads.
- `products(bucket, cell, state, value)`: the log product of the inputs, by the cell of the message and the state of the
  eliminated variable.
- `totals(bucket, cell, total, scale)`: the log sum of `products` over the states, and its maximum in the bucket.
- `message_joints(bucket, cell, probability)`: the posterior of the cells of the step's messages.
- `joints(bucket, cell, state, probability)`: the posterior of each row of `products`.
"""

import math


def _format_range(name: str, count: int) -> str:
    return f"(SELECT range AS {name} FROM range({count})) AS {name}_range"


def _format_address(shape: tuple[int, ...]) -> str:
    """Format `start` plus the stride times the state of each neighbor in `cell`."""
    axes = (axis for axis in range(1, len(shape)) if shape[axis] > 1)
    return " + ".join(
        ["start", *(f"((cell // {math.prod(shape[axis + 1 :])}) % {shape[axis]}) * s{axis}" for axis in axes)]
    )


def _format_reads(shape: tuple[int, ...], columns: str, source: str, routes: str) -> str:
    """Format `columns` of each row of `source`, with the address at which each input of its bucket is read."""
    return (
        f"(SELECT {columns}, {_format_address(shape)} + state * s0 AS address "
        f"FROM {source} AS t JOIN {routes} AS r ON t.bucket = r.bucket) AS reads"
    )


def format_product_statement(
    shape: tuple[int, ...], is_substitution: bool, buckets: str, routes: str, cells: str
) -> str:
    """Format `products` for buckets of `shape`. A substitution looks up one state for each cell of the message."""
    message_cells = f"{buckets} AS b CROSS JOIN {_format_range('cell', math.prod(shape[1:]))}"
    if is_substitution:
        lookups = f"SELECT bucket, input_count, cell, {_format_address(shape)} AS address FROM {message_cells}"
        source = (
            f"(SELECT bucket, input_count, cell, CAST(v.value AS BIGINT) AS state "
            f"FROM ({lookups}) AS l JOIN {cells} AS v ON l.address = v.address WHERE v.value >= 0)"
        )
    else:
        states = _format_range("state", shape[0])
        source = f"(SELECT bucket, input_count, cell, state FROM {message_cells} CROSS JOIN {states})"
    return f"""\
SELECT bucket, cell, state, sum(v.value) AS value
FROM {_format_reads(shape, "t.bucket, input_count, cell, state", source, routes)}
JOIN {cells} AS v ON reads.address = v.address
GROUP BY bucket, cell, state, input_count HAVING count(*) = input_count"""


def format_total_statement(is_substitution: bool, products: str) -> str:
    """Format `totals`. A substitution has at most one state for each cell."""
    sums = f"SELECT bucket, cell, value AS total FROM {products}"
    if not is_substitution:
        peaks = f"SELECT bucket, cell, max(value) AS peak FROM {products} GROUP BY bucket, cell"
        sums = (
            f"SELECT p.bucket, p.cell, peak + ln(sum(exp(value - peak))) AS total FROM {products} AS p "
            f"JOIN ({peaks}) AS m ON p.bucket = m.bucket AND p.cell = m.cell GROUP BY p.bucket, p.cell, peak"
        )
    return f"""\
WITH sums AS ({sums})
SELECT s.bucket, cell, total, scale
FROM sums AS s JOIN (SELECT bucket, max(total) AS scale FROM sums GROUP BY bucket) AS m ON s.bucket = m.bucket"""


def format_message_cells(bucket_count: int, totals: str) -> str:
    """Format the rows of `cells` for the messages of a step without columns."""
    return f"SELECT bucket + cell * {bucket_count} AS address, total - scale AS value FROM {totals}"


def format_list_cells(bucket_count: int, message_size: int, messages: str) -> str:
    """Format the rows of `cells` for the `messages(bucket, message)` of a step with columns."""
    return (
        f"SELECT address, value FROM (SELECT bucket + cell * {bucket_count} AS address, "
        f"list_extract(message, cell + 1) AS value FROM {messages} AS m "
        f"CROSS JOIN {_format_range('cell', message_size)}) AS cells WHERE isfinite(value)"
    )


def format_joint_statement(is_substitution: bool, products: str, totals: str, message_joints: str = "") -> str:
    """Format `joints`. A bucket without neighbors needs no `message_joints`."""
    # The state of a substituted variable is certain given its neighbors, which saves a join as large as the bucket.
    probability, joins = "1e0", ""
    if not is_substitution:
        probability, joins = "exp(value - total)", f" JOIN {totals} AS t ON p.bucket = t.bucket AND p.cell = t.cell"
    if message_joints:
        probability += " * n.probability"
        joins += f" JOIN {message_joints} AS n ON p.bucket = n.bucket AND p.cell = n.cell"
    return f"SELECT p.bucket, p.cell, state, {probability} AS probability FROM {products} AS p{joins}"


def format_distribution_statement(shape: tuple[int, ...], joints: str, routes: str) -> str:
    """Format `(address, probability)`: the posterior of each cell that the inputs in `routes` read."""
    reads = _format_reads(shape, "probability", joints, routes)
    return f"SELECT address, sum(probability) AS probability FROM {reads} GROUP BY address"


def format_message_joints(message_offset: int, bucket_count: int, message_size: int, input_joints: str) -> str:
    """Format `message_joints` for one step, from the `input_joints(address, probability)` of its receivers."""
    index = f"(address - {message_offset})"
    return (
        f"(SELECT {message_offset} + {index} % {bucket_count} AS bucket, {index} // {bucket_count} AS cell, "
        f"probability FROM {input_joints} AS j WHERE {index} >= 0 AND {index} < {bucket_count * message_size})"
    )
