"""What several strategies share: shaping, optimizers, recombination, stopping and restarts."""
