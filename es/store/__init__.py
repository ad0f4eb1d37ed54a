"""Every stored format: checkpoints, the journal and the run folder."""
