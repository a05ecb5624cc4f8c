"""`--split layers`: each rank holds a run of a language model's layers, and batches flow through them."""
