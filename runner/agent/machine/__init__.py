"""Reads the machine, and runs programs on it."""
