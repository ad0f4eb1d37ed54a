"""A run's settings, as flags and as TOML. None of this needs torch."""
