"""The aggregate functions that a model expression supports, and the DuckDB functions that it may not call."""

AGGREGATES = ("count", "count_if", "sum", "avg", "min", "max", "median", "mode", "bool_or", "bool_and")

_UNSUPPORTED_AGGREGATES = """
    any_value approx_count_distinct approx_quantile approx_top_k arbitrary arg_max arg_max_null arg_max_nulls_last
    arg_min arg_min_null arg_min_nulls_last argmax argmin array_agg bit_and bit_or bit_xor bitstring_agg combine_aggr
    corr count_star countif covar_pop covar_samp cume_dist decimal_average dense_rank entropy favg fill first
    first_value fsum geomean geometric_mean group_concat histogram histogram_exact json_group_array json_group_object
    json_group_structure kahan_sum kurtosis kurtosis_pop lag last last_value lead list listagg lttb mad max_by mean
    min_by nth_value ntile percent_rank product quantile quantile_cont quantile_disc rank rank_dense regr_avgx
    regr_avgy regr_count regr_intercept regr_r2 regr_slope regr_sxx regr_sxy regr_syy reservoir_quantile row_number
    sem skewness stddev stddev_pop stddev_samp string_agg sum_no_overflow sumkahan var_pop var_samp variance
    variant_group_object wavg weighted_avg
"""
_VOLATILE_FUNCTIONS = """
    current_connection_id current_query current_query_id current_transaction_id currval error gen_random_uuid nextval
    random setseed setval sleep_ms stats txid_current uuid uuidv4 uuidv7 vector_type write_log
"""
CLOCK_KEYWORDS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
_CLOCK_FUNCTIONS = """
    ago current_localtime current_localtimestamp get_current_time get_current_timestamp now today transaction_timestamp
"""
_NON_SCALAR_FUNCTIONS = "columns generate_subscripts regexp_split_to_table unlist unnest"

CLASS_SQL_FIX = "compute it as a column in the class's `sql`"

# Maps the name of each forbidden function to the problem and the fix of its error message.
FORBIDDEN_FUNCTIONS = {
    name: reason
    for names, reason in [
        (_UNSUPPORTED_AGGREGATES.split(), ("is not one of the aggregates", f"use one of {', '.join(AGGREGATES)}")),
        (
            _VOLATILE_FUNCTIONS.split(),
            ("is volatile", "remove it; for a random event, declare an attribute with a `p`"),
        ),
        (
            [*_CLOCK_FUNCTIONS.split(), *CLOCK_KEYWORDS],
            ("changes with the clock", "write the date, as in DATE '2026-01-31'"),
        ),
        (_NON_SCALAR_FUNCTIONS.split(), ("does not return a single value", CLASS_SQL_FIX)),
    ]
    for name in names
}
