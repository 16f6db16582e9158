"""Size limits on model files and query expressions. Each is well above realistic use."""

MAX_FILE_BYTES = 4_000_000
MAX_YAML_DEPTH = 32
MAX_ALIASED_CHARACTERS = 1_000_000
MAX_STATES = 10_000
MAX_NUMBER_DIGITS = 400
MAX_EXPRESSION_CHARACTERS = 100_000
MAX_GENERIC_DEPTH = 30
MAX_RECURSIVE_STATES = 300
# These two keep sqlglot's recursive parser and generator within Python's recursion limit.
MAX_BRACKET_DEPTH = 20
MAX_OPERATOR_DEPTH = 150
# A longer chain of one operator is grouped to fit that depth. DuckDB parses it first, and allows 1,000 levels.
MAX_CHAIN_LENGTH = 600
