"""The intermediate representation: a graph of factor templates, one for each attribute of a class."""
