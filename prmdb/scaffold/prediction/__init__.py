"""`init --target`: a search of the schema for the predictors of one column."""
