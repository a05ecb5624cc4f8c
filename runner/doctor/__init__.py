"""Pure rules that turn facts, probe results and logs into findings."""
