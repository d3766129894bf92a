"""Starting a job's ranks, and bringing them together."""
