"""The `iconize` command: rewrite a model with the private members of one class marginalized into CPTs."""

from prmdb.iconize.run import iconize_class as iconize_class
