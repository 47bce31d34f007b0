"""What every method shares: the trainer, optimisers, teachers, checkpoints and the run folder."""
