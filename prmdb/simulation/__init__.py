"""`simulate` and `sample`: possible worlds drawn from the posterior, and queried with SQL or written as a database."""
