"""Moves files between the operator and the nodes."""
