"""The commands that need no package of their own."""
