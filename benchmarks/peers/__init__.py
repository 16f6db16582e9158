"""Peer implementations of the workloads. They share no code with prmdb, so their answers are an independent check."""
