"""Runs: their specs, their control and their records."""
