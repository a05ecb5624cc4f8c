"""The data that operators, keepers and queues exchange and store."""
