"""From sources to batches: the order, crops and worker processes."""
