"""Gathers facts from the nodes, and judges them by the pure rules in `rules`."""
