"""Looks into a run: its log, progress, stacks and cause of failure."""
