"""Starts an attempt's ranks: the waiting Python, the launcher and the shim."""
