"""The databases in which `infer` publishes posteriors."""
