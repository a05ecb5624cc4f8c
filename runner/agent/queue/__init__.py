"""The queue: one process for each machine and login, which starts waiting runs when their GPUs are free."""
