"""Starts, restarts and stops runs, and runs single commands on the nodes."""
