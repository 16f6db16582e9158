"""What-if analysis: tables of scenarios, each a set of edits to a query that is evaluated independently."""
