"""Writes cluster.toml: for `init`, `add`, `import` and `demo`."""
