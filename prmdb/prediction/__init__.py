"""`predict` and `anomalies`: one result row for each instance of a class, under its own key columns."""
