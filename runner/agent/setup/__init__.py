"""Builds the environments of `rankdeck setup` on a node."""
