"""Measures a job on each node, and predicts which nodes make it fastest."""
