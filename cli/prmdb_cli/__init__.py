"""The prmdb command."""
