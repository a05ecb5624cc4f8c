"""Writes cluster.toml, from hosts or from the way that a user launches today."""
