"""Bucket elimination as joins and `GROUP BY` in the database, on the same steps as `numpy_executor`.

The statements are formatted as text, from integers and generated table names alone. They have thousands of nodes, and
rendering them from trees would take longer than running them.
"""
