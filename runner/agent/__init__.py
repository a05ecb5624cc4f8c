"""Runs on a node. Imports only the standard library, psutil and pynvml."""
