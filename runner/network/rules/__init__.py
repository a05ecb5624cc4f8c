"""Pure rules: what the probes saw in, findings out."""
