"""What is known of runs: their specs, merged records, logs, progress and root causes."""
