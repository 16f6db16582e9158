"""Expected answers that need no inference engine: closed forms and long reference runs."""
