"""Selection of the rows that can affect a query."""
