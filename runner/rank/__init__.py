"""Runs in the training Python, beside the user's script."""
